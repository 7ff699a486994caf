"""Let a stage that stands around calls try itself out on the eager model, for `tune`."""

from contextlib import ExitStack
from functools import partial
from statistics import fmean
from typing import Any

from ..contract.backend import Backend, attribute_of
from ..errors import BenchError, Unsupported
from ..models.capture import replaced
from ..models.targets import make_target
from ..protocol import Calibration
from ..results.figures import Figures
from .baseline import Baseline
from .free_run import run_free
from .media import Media
from .quality import eagers_samples

_SAMPLES = 3
_USUAL_GENERATIONS = 14
"""What a calibration takes in all, in generations of eager."""
_BEST_DB = 100


def calibrate(baseline: Baseline, request: Calibration, eager: Figures) -> list[dict[str, Any]]:
    """Nothing if the stage refuses the model, which its own row will say."""
    workload, parts = baseline.workload, baseline.chosen
    if workload.has_random_weights or not eager.pipeline:
        return []

    def targets() -> list[Any]:
        return [make_target(workload.pipeline, part, [], workload.device) for part in parts]

    stage: Backend = request.stage.load_factory()(request.stage.load_options())
    try:
        stage.check(workload.pipeline, targets())
    except Unsupported:
        return []
    if (needed_s := _USUAL_GENERATIONS * eager.pipeline.median_ms / 1000) > request.most_s:
        raise BenchError(f"that takes about {needed_s:.0f} s, over a quarter of the --budget")
    baseline.meter.phases.begin("calibration")
    samples = eagers_samples(baseline, request.prompts[:_SAMPLES])

    def judge(tried: Backend) -> float:
        tried.check(workload.pipeline, targets())
        with ExitStack() as stack:
            for target in targets():
                if (wrapped := tried.wrap(target)) is not target.forward:
                    attribute = attribute_of(target.module, target.method)
                    stack.enter_context(replaced(target.module, attribute, wrapped))
            scores = []
            for prompt, seed, original in samples:
                run = run_free(baseline.main, partial(workload.generate_sample, prompt, seed))
                scores.append(run.media(workload).likeness_db(Media.load(original)))
        return fmean(min(each, _BEST_DB) for each in scores)

    return [dict(each) for each in stage.calibrate(request.strengths, judge)] if samples else []

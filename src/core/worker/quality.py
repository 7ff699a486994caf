"""How far a row's final pictures are from eager's, over several prompts and seeds."""

import math
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract.workload import Workload
from ..errors import BenchError, Unsupported, summarise
from ..protocol import WORST_PAIR_FILE, Metric, Outcome
from ..results.model import Quality, Score
from .baseline import Baseline
from .images import pixels_of, psnr_db, save_pair

_FIRST_SEED = 1000
"""Past those of the timed generations."""
_REPEATS_ITSELF_DB = 40


class _Sample(NamedTuple):
    prompt: str | None
    """None is the workload's own."""
    seed: int
    original: Tensor


class QualityCheck:
    """Create it while the model is eager: it takes eager's pictures."""

    def __init__(self, baseline: Baseline) -> None:
        self._workload, self._phases = baseline.workload, baseline.meter.phases
        workload, job, own = baseline.workload, baseline.meter.job, baseline.main.record.pixels
        self._request, self._has_cache = job.quality, "cache" in job.stages
        self._samples: list[_Sample] = []
        if workload.has_random_weights and not (job.quality and job.quality.is_asked_for):
            self._request = None
        if not self._request or own is None:
            return
        self._phases.begin("eager quality")
        self._samples.append(_Sample(None, workload.options.seed, own))
        repeats_itself = type(workload).generate_with_seed is Workload.generate_with_seed
        for index, text in enumerate(() if repeats_itself else self._request.prompts):
            prompt = text if workload.has_prompt else None
            seed = workload.options.seed + _FIRST_SEED + index
            self._samples.append(_Sample(prompt, seed, baseline.pictures(prompt, seed)))

    def report(self, output: Any, outcome: Outcome, folder: Path) -> None:
        """`output` is the backend's own generation. Call it late, as a prompt may recompile."""
        if self._request and not self._samples and any(self._limits(is_video=False).values()):
            outcome.reject("failed", "its quality cannot be judged: the workload makes no picture")
        if not self._request or not self._samples:
            return
        self._phases.begin("quality")
        workload, (first, *others) = self._workload, self._samples
        pairs = [(first, own := pixels_of(workload, output))]
        for sample in others:
            try:
                generated = workload.generate_sample(sample.prompt, sample.seed)
            except Unsupported as error:
                outcome.warnings.append(f"its quality lacks a prompt: {summarise(error)}")
            else:
                pairs.append((sample, pixels_of(workload, generated)))
        if any(got is None or got.shape != sample.original.shape for sample, got in pairs):
            outcome.reject("inaccurate", "its pictures have another size than eager's")
            return
        count = workload.pictures_across
        singly = [
            (sample._replace(original=original), picture)
            for sample, got in pairs
            if got is not None
            for original, picture in zip(
                sample.original.chunk(count, dim=2), got.chunk(count, dim=2), strict=True
            )
        ]
        self._judge(singly, outcome, folder)
        if self._has_cache:
            again = pixels_of(workload, workload.generate())
            if own is None or again is None or (psnr_db(again, own) or 0) < _REPEATS_ITSELF_DB:
                outcome.reject("inaccurate", "its picture depends on earlier generations")

    def _judge(self, pairs: list[tuple[_Sample, Tensor]], outcome: Outcome, folder: Path) -> None:
        assert self._request
        limits = self._limits(is_video=len(pairs[0][1]) > 1)
        scores, worst_pairs = {}, {}
        for name, metric in self._request.metrics.items():
            values = [self._measure(name, metric, got, sample.original) for sample, got in pairs]
            worst = (min if metric.higher_is_better else max)(values)
            worst_pairs[name], limit = pairs[values.index(worst)], limits[name]
            scores[name] = Score(
                worst=worst,
                mean=fmean(values),
                limit=limit,
                higher_is_better=metric.higher_is_better,
            )
        missed = [
            name
            for name, score in scores.items()
            if score.limit is not None and score.worst != score.limit
            if (score.worst < score.limit) == score.higher_is_better
        ]
        sample, got = worst_pairs[[*missed, *scores][0]]
        save_pair(sample.original, got, folder / WORST_PAIR_FILE)
        outcome.quality = Quality(
            scores=scores, samples=len(pairs), worst_prompt=sample.prompt, worst_seed=sample.seed
        )
        for name in missed:
            worst, limit = scores[name].worst, scores[name].limit
            outcome.reject(
                "inaccurate", f"its worst {name} is {worst:.4g}, and the limit {limit:g}"
            )

    def _measure(self, name: str, metric: Metric, got: Tensor, original: Tensor) -> float:
        device = self._workload.device
        pair = (
            x.to(device).unflatten(2, (-1, 3)).permute(0, 3, 1, 2) / 255 for x in (got, original)
        )
        with torch.autocast(device.type, enabled=False):
            value = float(resolve_name(metric.factory)(*pair))
        if not math.isfinite(value):
            raise BenchError(f"the metric {name} gave {value}")
        return value

    def _limits(self, is_video: bool) -> dict[str, float | None]:
        """With none from the user, a cache on trained weights gets the metrics' own."""
        assert self._request
        metrics = self._request.metrics.items()
        given = {name: metric.limit for name, metric in metrics}
        is_unbounded = all(limit is None for limit in given.values())
        if not (is_unbounded and self._has_cache) or self._workload.has_random_weights:
            return given
        return given | {k: m.limits_for_caches[is_video] for k, m in metrics if m.limits_for_caches}

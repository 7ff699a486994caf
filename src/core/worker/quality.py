"""How far a row's final pictures and sound are from eager's, over several prompts and seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract.workload import overrides
from ..errors import BenchError, Unsupported, summarise
from ..protocol import WORST_PAIR_FILE, Metric, Outcome, QualityRequest
from ..results.figures import Quality, Score
from .baseline import Baseline
from .free_run import run_free
from .media import Media, files_of_timed, psnr_db, save_pair

_FIRST_SEED = 1000
"""Past those of the timed generations."""
_REPEATS_ITSELF_DB = 40
_UNLIKE_DB = 15


class Sample(NamedTuple):
    prompt: str | None
    """None is the workload's own."""
    seed: int
    original: Path
    """The file of eager's `Media`."""

    @property
    def where(self) -> str:
        return f"with seed {self.seed}" + (
            f" and the prompt {self.prompt!r}" if self.prompt else ""
        )


def eagers_samples(baseline: Baseline, prompts: Sequence[str]) -> list[Sample]:
    """Each with a seed of its own. None for a workload that repeats itself, or makes nothing."""
    workload, samples = baseline.workload, []
    varies = overrides(workload, "generate_with_seed", "generate_sample")
    for index, text in enumerate(
        prompts if varies and Media.load(baseline.own_media).kinds else ()
    ):
        prompt = text if workload.has_prompt else None
        seed = workload.options.seed + _FIRST_SEED + index
        try:
            samples.append(Sample(prompt, seed, baseline.sample(prompt, seed)))
        except ValueError as error:  # how pipelines refuse a prompt
            raise BenchError(f"eager refuses the prompt {prompt!r}: {summarise(error)}") from error
    return samples


class QualityCheck:
    """Create it while the model is eager: it takes eager's pictures."""

    def __init__(self, baseline: Baseline) -> None:
        workload, job = baseline.workload, baseline.meter.job
        self._baseline, self._workload, self._request = baseline, workload, job.quality
        self._own = Sample(None, workload.options.seed, baseline.own_media)
        self._others: list[Sample] = []
        if workload.has_random_weights and not (job.quality and job.quality.is_asked_for):
            self._request = None
        if job.is_baseline:
            return
        baseline.meter.phases.begin("eager quality")
        baseline.keep_own_media()
        if self._request:
            self._others = eagers_samples(baseline, self._request.prompts)

    def report_own(self, file: Path, outcome: Outcome, folder: Path) -> None:
        """Of the workload's own generation, which every row makes, and of the next timed ones."""
        own, original = Media.load(file), Media.load(self._own.original)
        own.save_pictures(folder)
        if own.sound is not None:
            outcome.model["sound"] = True
        outcome.reject("inaccurate", next(own.defects(original), None))
        later = zip(files_of_timed(file)[1:], files_of_timed(self._own.original)[1:], strict=True)
        for got, wanted in (pair for pair in later if all(map(Path.exists, pair))):
            if defect := next(Media.load(got).defects(Media.load(wanted)), None):
                outcome.reject("inaccurate", f"{defect}, in a timed generation")
        is_comparable = own.has_size_of(original) and not self._baseline.meter.job.is_baseline
        if not is_comparable or own.pixels is None or original.pixels is None:
            return
        psnr = psnr_db(own.pixels, original.pixels)
        outcome.image_identical = math.isinf(psnr)
        outcome.psnr_db = None if math.isinf(psnr) else psnr
        # No gate here, because rounding alone grows over a generation that runs free.
        if psnr < _UNLIKE_DB and not self._request:
            outcome.warnings.append("its image is nothing like eager's; look at both")

    def report_samples(self, file: Path, outcome: Outcome, folder: Path) -> None:
        """Call it late, as a prompt may recompile."""
        if not self._request:
            return
        workload, own = self._workload, Media.load(file)
        self._baseline.meter.phases.begin("quality")
        scorer = _Scorer(self._baseline, self._request, Media.load(self._own.original))
        outcome.reject("failed", scorer.unjudgeable())
        scorer.add(self._own, own, outcome)
        for sample in self._others:
            request = partial(workload.generate_sample, sample.prompt, sample.seed)
            try:
                run = run_free(self._baseline.main, request)
            except Unsupported as error:
                problem = f"its quality cannot be judged {sample.where}: {summarise(error)}"
                if scorer.has_limits:
                    outcome.reject("failed", f"{problem}; a limit must hold for every prompt")
                    break
                outcome.warnings.append(problem)
            else:
                scorer.add(sample, run.media(workload), outcome)
        scorer.report(outcome, folder)
        if _skips_work(self._baseline):
            again = run_free(self._baseline.main, workload.generate).media(workload)
            if again.likeness_db(own) < _REPEATS_ITSELF_DB:
                outcome.reject("inaccurate", "its result depends on earlier generations")


def _skips_work(baseline: Baseline) -> bool:
    return "cache" in baseline.meter.job.stages or bool(baseline.main.skipped_flops)


class _Judged(NamedTuple):
    value: float
    sample: Sample
    original: Tensor
    got: Tensor


class _Scorer:
    """Takes one generation at a time, and keeps only the worst by each metric."""

    def __init__(self, baseline: Baseline, request: QualityRequest, original: Media) -> None:
        workload, job = baseline.workload, baseline.meter.job
        self._device, self._asked = workload.device, request.metrics
        self._metrics = {k: m for k, m in request.metrics.items() if m.medium in original.kinds}
        self._values: dict[str, list[float]] = defaultdict(list)
        self._worst: dict[str, _Judged] = {}
        self._below_floor: str | None = None
        self._limits = {name: m.limit for name, m in self._metrics.items() if m.limit is not None}
        self._floors: dict[str, float] = {}
        if "snr" in self._metrics and (least_db := self._asked["psnr"].limit) is not None:
            self._limits.setdefault("snr", least_db)
        if workload.has_random_weights:
            return
        is_video = original.pixels is not None and len(original.pixels) > 1
        takes_defaults = _skips_work(baseline) and not self._limits
        for name, metric in self._metrics.items():
            if takes_defaults and metric.limits_for_caches:
                self._limits[name] = metric.limits_for_caches[is_video]
            if job.tolerance is not None and metric.floor is not None:
                self._floors[name] = _worse(metric, metric.floor, self._limits.get(name))

    @property
    def has_limits(self) -> bool:
        return bool(self._limits or self._floors)

    def unjudgeable(self) -> str | None:
        for name, metric in self._asked.items():
            is_met_by_sound = name == "psnr" and "snr" in self._metrics
            if metric.limit is not None and name not in self._metrics and not is_met_by_sound:
                return f"its {name} cannot be judged: the workload makes no {metric.medium}"
        return None

    def add(self, sample: Sample, media: Media, outcome: Outcome) -> None:
        original = Media.load(sample.original)
        if defect := next(media.defects(original), None):
            outcome.reject("inaccurate", f"{defect}, {sample.where}")
        if not media.has_size_of(original):
            return
        for name, metric in self._metrics.items():
            pairs = zip(original.singly(metric.medium), media.singly(metric.medium), strict=True)
            for wanted, got in pairs:
                value = self._measure(name, got, wanted)
                self._values[name].append(value)
                if name not in self._worst or _misses(metric, value, self._worst[name].value):
                    self._worst[name] = _Judged(value, sample, wanted, got)
                if name in self._floors and not self._below_floor:
                    self._check_floor(name, _Judged(value, sample, wanted, got))

    def report(self, outcome: Outcome, folder: Path) -> None:
        if not self._worst:
            return
        scores = {
            name: Score(
                worst=worst.value,
                mean=fmean(self._values[name]),
                limit=self._limits.get(name),
                higher_is_better=self._metrics[name].higher_is_better,
            )
            for name, worst in self._worst.items()
        }
        missed = [
            name
            for name, limit in self._limits.items()
            if _misses(self._metrics[name], scores[name].worst, limit)
        ]
        shown = [*missed, *scores][0]
        worst = self._worst[shown]
        if self._metrics[shown].medium == "pictures":
            save_pair(worst.original, worst.got, folder / WORST_PAIR_FILE)
        outcome.quality = Quality(
            scores=scores,
            samples=len(self._values[shown]),
            worst_prompt=worst.sample.prompt,
            worst_seed=worst.sample.seed,
        )
        for name in missed:
            fault = f"its worst {name} is {scores[name].worst:.4g}, and the limit"
            outcome.reject("inaccurate", f"{fault} {self._limits[name]:g}")
        outcome.reject("inaccurate", self._below_floor)

    def _check_floor(self, name: str, whole: _Judged) -> None:
        """Frame by frame, since a video's other frames would hide a ruined one."""
        metric, floor = self._metrics[name], self._floors[name]
        values = {f"its {name}": whole.value}
        if metric.medium == "pictures" and len(whole.got) > 1:
            pairs = enumerate(zip(whole.got.split(1), whole.original.split(1), strict=True), 1)
            values = {f"the {name} of frame {n}": self._measure(name, *pair) for n, pair in pairs}
        what = (min if metric.higher_is_better else max)(values, key=values.__getitem__)
        if _misses(metric, values[what], floor):
            self._below_floor = (
                f"{what} is {values[what]:.4g} {whole.sample.where}, "
                f"and every lossy row must reach {floor:g}"
            )

    def _measure(self, name: str, got: Tensor, original: Tensor) -> float:
        metric = self._metrics[name]
        pair = [each.to(self._device) for each in (got, original)]
        if metric.medium == "pictures":
            pair = [each.permute(0, 3, 1, 2) / 255 for each in pair]
        with torch.autocast(self._device.type, enabled=False):
            value = float(resolve_name(metric.factory)(*pair))
        if not math.isfinite(value):
            raise BenchError(f"the metric {name} gave {value}")
        return value


def _misses(metric: Metric, value: float, limit: float) -> bool:
    return value < limit if metric.higher_is_better else value > limit


def _worse(metric: Metric, value: float, other: float | None) -> float:
    return other if other is not None and _misses(metric, other, value) else value

"""What another resolution or prompt length costs a backend, and how it does there."""

import math
from functools import partial

from ..contract.workload import overrides
from ..errors import Unsupported, summarise
from ..models.torch_private import compiler_activity
from ..protocol import Outcome
from ..results.figures import Figures, NewShape, Resize, Timing, named_shapes
from .accuracy import follow
from .baseline import Baseline
from .compiling import reason_of
from .free_run import run_free
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall
from .media import NOT_FINITE
from .record import RecordedCall, worst_eager_error
from .timing import Stopwatch, start_up_s, time_generations


class NewShapes:
    """Create it while the model is eager: it takes the records."""

    def __init__(self, baseline: Baseline) -> None:
        workload, job, phases = baseline.workload, baseline.meter.job, baseline.meter.phases
        self._baseline = baseline
        self._prompt: _Trial | None = None
        self._sizes: dict[tuple[int, int], _Trial] = {}
        if job.other_prompt_length and baseline.requests.length_matters:
            phases.begin("eager prompt length")
            self._prompt = _longer_prompt(baseline)
        for height, width in job.resolutions:
            phases.begin("eager resolutions")
            generate = partial(workload.generate_resized, height, width)
            resized = baseline.recorded(f"{width}x{height}", generate, spread=True)
            self._sizes[height, width] = _Trial(baseline, resized)

    def report(self, figures: Figures, outcome: Outcome) -> None:
        """Call it last, since a new shape may change the compiled code."""
        phases = self._baseline.meter.phases
        if self._prompt:
            phases.begin("prompt length")
            shape = outcome.other_prompt_length = self._prompt.result()
            if shape.status == "ok":
                try:
                    figures.new_length = self._time_new_lengths(shape)
                except Exception as error:
                    _blame(shape, error)
            if shape.status == "failed":
                outcome.warnings.append(f"it fails on a prompt of another length: {shape.reason}")
        for (height, width), trial in self._sizes.items():
            phases.begin("resolutions")
            outcome.resizes.append(Resize(height=height, width=width, **vars(trial.result())))
        for name, shape in named_shapes(outcome.resizes, outcome.other_prompt_length).items():
            if shape.status == "inaccurate":
                outcome.reject("inaccurate", f"{shape.reason}, at {name}")

    def _time_new_lengths(self, shape: NewShape) -> Timing | None:
        """Whole generations, since code that turned dynamic may be slower in every step."""
        baseline, job = self._baseline, self._baseline.meter.job
        workload = baseline.workload
        if not (workload.is_pipeline and overrides(workload, "new_request", "generate_sample")):
            return None
        for request in baseline.requests.of_extreme_lengths():
            request()
        requests = baseline.requests.of_new_lengths()

        def generate_ms() -> float:
            run = run_free(baseline.main, requests.pop(0))
            if not run.is_finite:
                shape.status, shape.reason = "inaccurate", NOT_FINITE
            return run.ms

        count = job.generations and min(job.generations, len(requests))
        most = min(job.samples or len(requests), len(requests))
        return time_generations(generate_ms, workload.device, count, most)


def _longer_prompt(baseline: Baseline) -> "_Trial | None":
    generate = baseline.workload.generate_with_longer_prompt
    try:
        longer = baseline.recorded("longer", generate, spread=False)
    except ValueError as error:  # how pipelines refuse a prompt
        baseline.warnings.append(f"a longer prompt could not be tried: {summarise(error)}")
        return None
    is_new = longer.record.has_other_shapes_than(baseline.main.record)
    return _Trial(baseline, longer) if is_new else None


def _blame(shape: NewShape, error: Exception) -> NewShape:
    """It costs this shape, not the row."""
    shape.status = "refused" if isinstance(error, Unsupported) else "failed"
    shape.reason = reason_of(error)
    return shape


class _Trial:
    def __init__(self, baseline: Baseline, generation: Generation) -> None:
        self._baseline, self._generation = baseline, generation

    def result(self) -> NewShape:
        baseline, record = self._baseline, self._generation.record
        if not record.has_other_shapes_than(baseline.main.record):
            return NewShape(status="failed", reason="the step has the shapes it already had")
        if baseline.meter.job.is_baseline:
            error = worst_eager_error(record.calls[baseline.workload.step])
            return NewShape(cost_s=0.0, recompiled=False, step=self._time_step(), error=error)
        try:
            return self._as_compiled()
        except Exception as error:
            return _blame(NewShape(), error)

    def _as_compiled(self) -> NewShape:
        baseline, generation, before = self._baseline, self._generation, compiler_activity()
        findings = follow(generation, baseline.limits(generation, baseline.meter.job.tolerance))
        laps = {name: list(each.values()) for name, each in findings.laps.items()}

        def settle(call: TargetCall, _: RecordedCall) -> None:
            work = FreshCalls(call.function, call.inputs)
            stopwatch = Stopwatch(baseline.workload.device, prepare=work.prepare)
            laps[call.name] += stopwatch.call_until_compiled(work)

        generation.replay(settle, generation.timed_calls([*filter(generation.can_repeat, laps)]))
        recompiled = compiler_activity() != before
        outermost = (v for k, v in laps.items() if not generation.record.calls[k][0].within)
        cost_s = sum(start_up_s(each, min(lap.seconds for lap in each)) for each in outermost)
        error, _ = findings.errors.get(baseline.workload.step, (math.inf, 0))
        return NewShape(
            status="inaccurate" if findings.fault else "ok",
            reason=findings.fault,
            cost_s=cost_s,
            recompiled=recompiled,
            step=self._time_step(),
            error=error if math.isfinite(error) else None,
        )

    def _time_step(self) -> Timing | None:
        meter, step = self._baseline.meter, self._baseline.workload.step
        return meter.time_targets(self._generation, [step]).figures.step

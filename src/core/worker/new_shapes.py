"""What another resolution or prompt length costs a backend, and how it does there."""

import math
from functools import partial

from ..errors import Unsupported, summarise
from ..models.torch_private import compiler_activity
from ..protocol import Outcome
from ..results.model import NewShape, Resize, Timing, named_shapes
from ..results.stats import ratio
from .accuracy import follow
from .baseline import Baseline
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall
from .record import RecordedCall
from .timing import Stopwatch, start_up_s


class NewShapes:
    """Create it while the model is eager: it takes the records and eager's times."""

    def __init__(self, baseline: Baseline) -> None:
        workload, job, self._phases = baseline.workload, baseline.meter.job, baseline.meter.phases
        self._prompt: _Trial | None = None
        self._sizes: dict[tuple[int, int], _Trial] = {}
        if job.other_prompt_length and workload.has_prompt:
            self._phases.begin("eager prompt length")
            self._prompt = _longer_prompt(baseline)
        for height, width in job.resolutions:
            self._phases.begin("eager resolutions")
            generate = partial(workload.generate_resized, height, width)
            resized = baseline.recorded(f"{width}x{height}", generate, spread=True)
            self._sizes[height, width] = _Trial(baseline, resized)

    def report(self, outcome: Outcome) -> None:
        """Call it last, since a new shape may change the compiled code."""
        if self._prompt:
            self._phases.begin("prompt length")
            outcome.other_prompt_length = self._prompt.result()
        for (height, width), trial in self._sizes.items():
            self._phases.begin("resolutions")
            outcome.resizes.append(Resize(height=height, width=width, **vars(trial.result())))
        for name, shape in named_shapes(outcome.resizes, outcome.other_prompt_length).items():
            if shape.status == "inaccurate":
                outcome.reject("inaccurate", f"{shape.reason}, at {name}")


def _longer_prompt(baseline: Baseline) -> "_Trial | None":
    generate = baseline.workload.generate_with_longer_prompt
    try:
        longer = baseline.recorded("longer", generate, spread=False, only_if_new=True)
    except ValueError as error:  # how pipelines refuse a prompt
        baseline.warnings.append(f"a longer prompt could not be tried: {summarise(error)}")
        return None
    is_new = longer.record.has_other_shapes_than(baseline.main.record)
    return _Trial(baseline, longer) if is_new else None


class _Trial:
    def __init__(self, baseline: Baseline, generation: Generation) -> None:
        self._baseline, self._generation = baseline, generation
        self._eager = self._time_step()

    def result(self) -> NewShape:
        baseline, record = self._baseline, self._generation.record
        if not record.has_other_shapes_than(baseline.main.record):
            return NewShape(status="failed", reason="the step has the shapes it already had")
        if baseline.meter.job.is_baseline:
            steps = record.calls[baseline.workload.step]
            errors = [each.overall for call in steps for each in call.eager_errors.values()]
            error = max(errors, default=None)
            return NewShape(cost_s=0.0, recompiled=False, step=self._eager, error=error)
        try:
            return self._as_compiled()
        except Exception as error:  # costs this shape, not the row
            is_refused = isinstance(error, Unsupported)
            return NewShape(status="refused" if is_refused else "failed", reason=summarise(error))

    def _as_compiled(self) -> NewShape:
        baseline, generation, before = self._baseline, self._generation, compiler_activity()
        findings = follow(generation, baseline.limits(generation, baseline.meter.job.tolerance))
        laps = {name: list(each.values()) for name, each in findings.laps.items()}

        def settle(call: TargetCall, _: RecordedCall) -> None:
            if call.index == 0 and not generation.skips_work(call.name):
                work = FreshCalls(call.function, call.inputs)
                stopwatch = Stopwatch(baseline.workload.device, prepare=work.prepare)
                laps[call.name] += stopwatch.call_until_compiled(work)

        generation.replay(settle)
        recompiled = compiler_activity() != before
        outermost = (v for k, v in laps.items() if not generation.record.calls[k][0].within)
        cost_s = sum(start_up_s(each, min(lap.seconds for lap in each)) for each in outermost)
        step = self._time_step()
        speedup = ratio(self._eager.estimate, step.estimate) if self._eager and step else None
        error, _ = findings.errors.get(baseline.workload.step, (math.inf, 0))
        return NewShape(
            status="inaccurate" if findings.fault else "ok",
            reason=findings.fault,
            cost_s=cost_s,
            recompiled=recompiled,
            step=step,
            speedup=speedup and speedup.value,
            speedup_ci95=speedup and speedup.interval,
            error=error if math.isfinite(error) else None,
        )

    def _time_step(self) -> Timing | None:
        meter, step = self._baseline.meter, self._baseline.workload.step
        return meter.time_targets(self._generation, [step]).figures.step

"""What another resolution costs a backend, and how fast and accurate it is there."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..errors import Unsupported, summarise
from ..models.torch_private import compiler_activity
from ..results.model import Resize, Timing
from ..results.stats import ratio
from .accuracy import follow
from .baseline import Baseline
from .fresh import FreshCalls
from .intercept import TargetCall
from .record import RecordedCall
from .timing import Stopwatch, start_up_s


class Resolution:
    """Create it while the model is eager: it takes the record and eager's time."""

    def __init__(self, baseline: Baseline, height: int, width: int) -> None:
        self._baseline, self._height, self._width = baseline, height, width
        workload = baseline.workload
        baseline.meter.phases.begin("eager resolutions")
        generate = partial(workload.generate_resized, height, width)
        self._generation = baseline.recorded(f"{width}x{height}", generate, spread=True)
        self._steps = self._generation.record.calls[workload.step]
        self._eager = self._time_step()

    def outcome(self) -> Resize:
        baseline = self._baseline
        baseline.meter.phases.begin("resolutions")
        if baseline.main.record.like(baseline.workload.step, self._steps[0]):
            return self._result(status="failed", reason="the step has the shapes it already had")
        if baseline.meter.job.is_baseline:
            errors = [each.overall for call in self._steps for each in call.eager_errors.values()]
            error = max(errors, default=None)
            return self._result(cost_s=0.0, recompiled=False, step=self._eager, error=error)
        try:
            return self._as_compiled()
        except Exception as error:  # costs this resolution, not the row
            status = "refused" if isinstance(error, Unsupported) else "failed"
            return self._result(status=status, reason=summarise(error))

    def _as_compiled(self) -> Resize:
        baseline, generation, before = self._baseline, self._generation, compiler_activity()
        findings = follow(generation, baseline.limits(generation, baseline.meter.job.tolerance))
        laps = {name: list(each.values()) for name, each in findings.laps.items()}

        def settle(call: TargetCall, _: RecordedCall) -> None:
            if call.index == 0 and not generation.record.skips_work(call.name):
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
        return self._result(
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

    def _result(self, **found: Any) -> Resize:
        return Resize(height=self._height, width=self._width, **found)


def first_fault(resizes: Sequence[Resize]) -> str | None:
    wrong = (resize for resize in resizes if resize.status == "inaccurate")
    return next((f"{resize.reason}, at {resize.width}x{resize.height}" for resize in wrong), None)

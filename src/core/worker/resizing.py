"""What another resolution costs a backend, and how fast and accurate it is there."""

import math
from collections.abc import Sequence

from ..errors import Unsupported, summarise
from ..models.capture import Recording, recording
from ..models.tensors import shapes_in
from ..models.torch_private import compiler_activity
from ..results.model import Resize, Timing
from ..results.stats import ratio
from .accuracy import Gate
from .calls import nothing_compiles, time_checked
from .compiling import call_until_compiled
from .measuring import Meter
from .subject import Subject
from .timing import start_up_s


class Resolution:
    """Create it while the model is eager: it takes the references and eager's time."""

    def __init__(self, meter: Meter, height: int, width: int) -> None:
        self._meter, self._height, self._width = meter, height, width
        workload = meter.workload
        with recording({s.part: (s.module, s.part.method) for s in meter.subjects}) as seen:
            workload.generate_resized(height, width)
        self._subjects = [
            Subject(s.pipeline, s.part, seen[s.part], Recording()) for s in meter.subjects
        ]
        [self._step] = [subject for subject in self._subjects if subject.name == workload.step]
        self._is_new = shapes_in(self._step.timed_call) != shapes_in(meter.step.timed_call)
        self._gates = {
            s.name: Gate(s.name, s.module, s.invoke, s.checked_calls, workload.dtype)
            for s in self._subjects
        }
        self._eager = self._time_step()

    def outcome(self) -> Resize:
        if not self._is_new:
            return self._result(status="failed", reason="the step has the shapes it already had")
        return self._as_eager() if self._meter.job.is_baseline else self._as_compiled()

    def _as_eager(self) -> Resize:
        error = max(self._gates[self._step.name].eager_errors)
        return self._result(cost_s=0.0, recompiled=False, step=self._eager, error=error)

    def _as_compiled(self) -> Resize:
        try:
            return self._try()
        except Exception as error:  # costs this resolution, not the row
            status = "refused" if isinstance(error, Unsupported) else "failed"
            return self._result(status=status, reason=summarise(error))

    def _try(self) -> Resize:
        before, cost_s = compiler_activity(), 0.0
        for subject in self._subjects:
            for call in subject.seen.calls:
                laps = call_until_compiled(self._meter.stopwatch, subject.repeatable(call))
                cost_s += start_up_s(laps, min(lap.seconds for lap in laps))
        recompiled = compiler_activity() != before
        step = self._time_step()
        findings = {
            name: gate.check(self._meter.job.tolerance) for name, gate in self._gates.items()
        }
        faults = [f"{name} {f.fault}" for name in findings for f in findings[name] if f.fault]
        error = max(finding.error for finding in findings[self._step.name])
        speedup = ratio(self._eager.estimate, step.estimate)
        return self._result(
            status="inaccurate" if faults else "ok",
            reason=faults[0] if faults else None,
            cost_s=cost_s,
            recompiled=recompiled,
            step=step,
            speedup=speedup.value,
            speedup_ci95=speedup.interval,
            error=error if math.isfinite(error) else None,
        )

    def _time_step(self) -> Timing:
        stopwatch, name, work = self._meter.stopwatch, self._step.name, self._step.timed_work()
        steady = stopwatch.warm_up(work)[-1]
        with nothing_compiles(name):
            return time_checked(name, work, stopwatch, steady, self._meter.job.samples).timing

    def _result(self, **found: object) -> Resize:
        return Resize(height=self._height, width=self._width, **found)  # type: ignore[arg-type]


def first_fault(resizes: Sequence[Resize]) -> str | None:
    wrong = (resize for resize in resizes if resize.status == "inaccurate")
    return next((f"{resize.reason}, at {resize.width}x{resize.height}" for resize in wrong), None)

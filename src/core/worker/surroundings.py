"""Judge what runs before and after the targets, such as text encoders, as a target is judged."""

from functools import partial

from ..errors import BenchError
from .accuracy import Limits, follow
from .baseline import Baseline
from .generation import Generation
from .recorder import add_references, make_record


class SurroundingsCheck:
    """Create it while the model is eager. It takes inputs that no backend has been shown."""

    def __init__(self, baseline: Baseline) -> None:
        workload, inner = baseline.workload, baseline.other
        self._baseline, file = baseline, baseline.folder / "surroundings"
        # The record answers for the targets, so what follows them gets eager's very outputs.
        around_targets = partial(inner.replay, lambda *_: None, {})
        generation = self._generation = Generation(workload, around_targets, [])
        last = inner.record.calls[inner.record.order[-1]]
        if workload.surroundings and all(call.can_be_skipped for call in last):
            generation.parts += workload.surroundings
            if not generation.load(file):
                self._record()
                generation.save(file)
            problems = generation.record.warnings.items()
            baseline.warnings += [f"{problem}: {cause}" for problem, cause in problems]
            generation.parts[:] = [p for p in generation.parts if p.name in generation.record.calls]

    def fault(self) -> str | None:
        generation, job = self._generation, self._baseline.meter.job
        if not generation.parts:
            return None
        limits = Limits([generation.record], generation.workload.dtype, job.tolerance)
        return follow(generation, limits).fault

    def _record(self) -> None:
        self._baseline.meter.phases.begin("reference")
        make_record(self._generation)
        try:
            add_references(self._generation, spread=True)
        except BenchError as error:  # the targets' inputs and the result are still compared
            record = self._generation.record
            record.warnings["what is around the targets is not judged"] = str(error)
            record.keep_only([])

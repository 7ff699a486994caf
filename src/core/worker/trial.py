"""The backend's half of a job: compile, check, measure, and check again."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..contract.backend import Backend
from ..contract.workload import Part
from ..errors import BenchError
from ..models.apply import load_backend, make_target
from ..models.tensors import copied
from ..protocol import Outcome
from .compiling import CompileClock
from .diagnosis import CompilerLog, strict_fault
from .inspection import Inspector
from .measuring import Measurement, Meter
from .memory import release_unused
from .watching import GenerationWatch


class _Reported(NamedTuple):
    """What the backend said of a target. The target itself would keep freed weights alive."""

    notes: dict[str, Any]
    graphs: int


class Trial:
    backend: Backend
    """Set by `run`."""

    def __init__(
        self,
        meter: Meter,
        inspectors: Sequence[Inspector],
        chosen: Sequence[Part],
        outcome: Outcome,
    ) -> None:
        self._meter = meter
        self._job = meter.job
        self._inspectors = {inspector.name: inspector for inspector in inspectors}
        self._to_compile = [subject for subject in meter.subjects if subject.part in chosen]
        self._outcome = outcome
        self._clock = CompileClock(meter.workload, self._to_compile, meter.stopwatch)

    def run(self) -> Measurement:
        log = CompilerLog()
        try:
            result, reported = self._compile_and_measure()
        except Exception as error:
            if type(error).__name__ != "FailOnRecompileLimitHit":
                raise
            raise BenchError(
                "a function reached Dynamo's recompile limit, past which it would run eagerly; "
                "remove the cause in the diagnosis, or raise Dynamo's recompile_limit"
            ) from error
        finally:  # it is of most use when the row fails
            diagnosis = self._outcome.diagnosis = log.diagnose()
        eager = [name for name in reported if not result.figures.targets[name].compiled]
        graphs = (diagnosis.graphs or 0) + sum(each.graphs for each in reported.values())
        diagnosis.eager_targets = eager
        diagnosis.graphs = graphs if graphs or len(eager) == len(reported) else None
        if diagnosis.cuda_graph_skips:
            self._outcome.warnings.append("CUDA graphs were asked for and skipped")
        if self._job.strict:
            self._outcome.reject("failed", strict_fault(diagnosis))
        return result

    def _compile_and_measure(self) -> tuple[Measurement, dict[str, _Reported]]:
        phases = self._meter.phases
        phases.begin("compile")
        reported = self._compile()
        release_unused(self._meter.workload.device)
        phases.begin("warm-up")
        watch = self._warm_up()

        phases.begin("checks")
        eager_shares = {name: self._check_it_is_compiled(name) for name in reported}
        self._check_accuracy("before")
        # Either side of that comparison may be off the truth by up to the limit.
        self._reject(watch.fault(2 * max(i.error_limit for i in self._inspectors.values())))
        self._check_side_effects()
        result = self._meter.measure()
        phases.begin("checks")
        self._check_accuracy("after")

        self._outcome.compile_s = self._clock.settle(result)
        for name, inspector in self._inspectors.items():
            figures = result.figures.targets[name]
            inspector.fill_in_compiled(figures)
            if name in reported:
                figures.compiled = eager_shares[name] != 1
                figures.eager_share, figures.notes = eager_shares[name], reported[name].notes
        return result, reported

    def _compile(self) -> dict[str, _Reported]:
        device = self._meter.workload.device
        targets = [
            make_target(s.pipeline, s.part, copied(s.seen.calls), device) for s in self._to_compile
        ]
        # Not before now: importing a compiler can patch torch, and so change the baseline.
        started = time.perf_counter()
        backend = self.backend = load_backend(self._job.backend)
        if self._job.load_from:
            backend.load(Path(self._job.load_from))
        self._clock.apply(backend, targets, started)
        self._clock.make_first_calls()
        return {target.name: _Reported(target.notes, target.graphs) for target in targets}

    def _warm_up(self) -> GenerationWatch:
        watch = GenerationWatch(self._meter.subjects, self._meter.step)
        with watch.active():
            self._clock.warm_up_generation()
        for _ in range(self._job.warmup_generations - 1):
            self._clock.warm_up_generation()
        return watch

    def _check_it_is_compiled(self, name: str) -> float | None:
        share = self._inspectors[name].eager_share()
        if share == 1:
            problem = f"{name} was not compiled: every layer of it ran eagerly"
            if self.backend.must_compile:
                raise BenchError(f"{problem}; is a variable such as TORCHDYNAMO_DISABLE set?")
            self._outcome.warnings.append(problem)
        return share

    def _check_accuracy(self, when: str) -> None:
        for inspector in self._inspectors.values():
            fault = inspector.check_accuracy(self._job.tolerance)
            self._reject(fault and f"{fault}, {when} timing")

    def _reject(self, fault: str | None) -> None:
        self._outcome.reject("inaccurate", fault)

    def _check_side_effects(self) -> None:
        with self.backend.settings():
            precision = torch.get_float32_matmul_precision()
        if precision != self._job.matmul_precision:
            raise BenchError(
                f"the backend changed float32 matmul precision to {precision!r}, which eager did "
                "not get; set run.matmul_precision instead"
            )
        warnings = self._outcome.warnings
        for name, inspector in self._inspectors.items():
            if not inspector.gate.output_survives_next_call():
                warnings.append(f"the next call of {name} overwrites its output")

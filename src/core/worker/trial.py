"""The backend's half of a job: compile, check, measure, and check again."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..apply import load_backend, make_target
from ..contract.backend import Backend
from ..contract.workload import Part
from ..errors import BenchError
from ..protocol import Outcome
from ..tensors import copied
from ..torch_private import compiler_activity
from .compiling import CompileClock
from .inspection import Inspector
from .measuring import Measurement, Meter
from .memory import release_unused
from .watching import GenerationWatch


class Trial:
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
        phases = self._meter.phases
        phases.begin("compile")
        backend, notes = self._compile()
        release_unused(self._meter.workload.device)
        phases.begin("warm-up")
        watch = self._warm_up()

        phases.begin("checks")
        eager_shares = {name: self._check_it_is_compiled(backend, name) for name in notes}
        self._check_accuracy("before")
        # Either side of that comparison may be off the truth by up to the limit.
        self._reject(watch.fault(2 * max(i.error_limit for i in self._inspectors.values())))
        self._check_side_effects(backend)
        result = self._meter.measure()
        phases.begin("checks")
        self._check_accuracy("after")

        self._outcome.compile_s = self._clock.settle(result)
        for name, inspector in self._inspectors.items():
            figures = result.figures.targets[name]
            inspector.fill_in_compiled(figures)
            figures.compiled = name in notes and eager_shares[name] != 1
            figures.eager_share, figures.notes = eager_shares.get(name), notes.get(name, {})
        if self._job.save_to:
            Path(self._job.save_to).mkdir()
            backend.save(Path(self._job.save_to))
        return result

    def _compile(self) -> tuple[Backend, dict[str, dict[str, Any]]]:
        """Keeps only the targets' notes: a target would keep alive what the backend freed."""
        device = self._meter.workload.device
        targets = [
            make_target(s.pipeline, s.part, copied(s.seen.calls), device) for s in self._to_compile
        ]
        # Not before now: importing a compiler can patch torch, and so change the baseline.
        started = time.perf_counter()
        backend = load_backend(self._job.backend)
        if self._job.load_from:
            backend.load(Path(self._job.load_from))
        self._clock.apply(backend, targets, started)
        self._clock.make_first_calls()
        return backend, {target.name: target.notes for target in targets}

    def _warm_up(self) -> GenerationWatch:
        subjects = self._meter.subjects
        [step] = [subject for subject in subjects if subject.name == self._meter.workload.step]
        watch = GenerationWatch(subjects, step)
        with watch.active():
            self._clock.warm_up_generation()
        for _ in range(self._job.warmup_generations - 1):
            self._clock.warm_up_generation()
        return watch

    def _check_it_is_compiled(self, backend: Backend, name: str) -> float | None:
        share = self._inspectors[name].eager_share()
        if share == 1:
            problem = f"{name} was not compiled: every layer of it ran eagerly"
            if backend.must_compile:
                raise BenchError(f"{problem}; is a variable such as TORCHDYNAMO_DISABLE set?")
            self._outcome.warnings.append(problem)
        return share

    def _check_accuracy(self, when: str) -> None:
        for inspector in self._inspectors.values():
            fault = inspector.check_accuracy(self._job.tolerance)
            self._reject(fault and f"{fault}, {when} timing")

    def _reject(self, fault: str | None) -> None:
        if fault and self._outcome.status == "ok":
            self._outcome.status, self._outcome.reason = "inaccurate", fault

    def _check_side_effects(self, backend: Backend) -> None:
        with backend.settings():
            precision = torch.get_float32_matmul_precision()
        if precision != self._job.matmul_precision:
            raise BenchError(
                f"the backend changed float32 matmul precision to {precision!r}, which eager did "
                "not get; set run.matmul_precision instead"
            )
        warnings = self._outcome.warnings
        if compiler_activity().cuda_graph_skips:
            warnings.append("CUDA graphs were asked for and skipped; the log says why")
        for name, inspector in self._inspectors.items():
            if not inspector.gate.output_survives_next_call():
                warnings.append(f"the next call of {name} overwrites its output")

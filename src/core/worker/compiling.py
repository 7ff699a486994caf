"""Apply a backend, and account for all the time until its calls run at full speed."""

import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from torch import nn

from ..contract.backend import Call, Target
from ..contract.workload import Part
from ..errors import BenchError, Unsupported, summarise
from ..models.stacked_backend import StackedBackend
from ..models.targets import autocast_of, implicit_targets, make_target, optional_targets
from ..models.tensors import copied, synchronize, tensors_in, weights_in
from ..models.torch_private import compiler_activity
from .accuracy import Findings, Limits, follow
from .baseline import Baseline
from .fresh import FreshCalls
from .intercept import TargetCall
from .measuring import Measurement
from .record import RecordedCall, same
from .skipping import share_of_flops, skipped_share
from .timing import Lap, Stopwatch, start_up_s

RECOMPILE_LIMIT = "a function reached Dynamo's recompile limit, past which it would run eagerly"


class Compilation:
    """Compilation is lazy, so its cost is spread over `compile` and the calls that follow."""

    def __init__(self, baseline: Baseline) -> None:
        self.left_eager: dict[str, str] = {}
        self.notes: dict[str, dict[str, Any]] = {}
        self.graphs = 0
        self.is_in_first_call = False
        self.skipped_share: float | None = None
        self.eager_shares: dict[str, float | None] = {}
        self.warnings: list[str] = []
        self._generation, self._workload = baseline.main, baseline.workload
        self._job, self._chosen = baseline.meter.job, baseline.chosen
        self._requests = baseline.requests
        self._first_recording = baseline.recordings[self._chosen[0].name]
        is_cast = any(self._first_recording.autocast.values())
        self.needs_example = baseline.has_found_defaults or is_cast
        self._applying_s = 0.0
        self._in_compile_s: dict[str, float] = defaultdict(float)
        self._first_calls: dict[str, dict[int, list[Lap]]] = defaultdict(dict)
        self._generations: list[tuple[Lap, bool]] = []

    @property
    def compiled(self) -> list[Part]:
        return [part for part in self._chosen if part.name not in self.left_eager]

    def compile(self, examples: dict[str, Any], limits: Limits) -> Findings:
        """The first generation compiles what is lazy, in the context that real use has."""
        generation, pipeline = self._generation, self._workload.pipeline
        choice = self._job.targets
        optional = optional_targets(
            self._chosen, choice, self._workload.step, generation.record.order
        )
        originals = {p.name: p.module(pipeline) for p in self._chosen if p.name in optional}
        # Only while they are held can a part's replaced layers be put back.
        self._held = [[*each.modules(), *weights_in(each)] for each in originals.values()]
        self.is_in_first_call = True  # a backend may call its target as it compiles
        self._apply(examples, originals)
        # A call from within compiled code cannot be watched.
        outer = {part.name for part in self.compiled}
        calls = generation.record.calls
        generation.parts[:] = [p for p in generation.parts if calls[p.name][0].within not in outer]

        def begin_call(_: str, call: RecordedCall) -> bool:
            self.is_in_first_call = call.index == 0
            return True

        findings = self._followed = follow(generation, limits, begin_call, may_raise=optional)
        self.is_in_first_call = False
        if computed := self.backend.computed:
            self.skipped_share = 1 - computed.total() / sum(len(calls[name]) for name in computed)
        if generation.skipped_flops:
            share = share_of_flops(generation, findings.skipped_flops)
            self.skipped_share = min(1, (self.skipped_share or 0) + share)
        for name, error in findings.raised.items():
            self._leave_eager(name, error, originals[name])
        self._held.clear()
        if not findings.raised:
            return findings
        again = follow(generation, limits)
        again.fault = findings.fault or again.fault
        return again

    def warm_up(self) -> None:
        stopwatch = Stopwatch(self._workload.device)
        for _ in range(self._job.warmup_generations - 1):
            before = compiler_activity()
            lap = stopwatch.lap(self._requests.next())
            self._generations.append((lap, compiler_activity() != before))
        record = self._generation.record
        wanted = {
            name: {
                call.index
                for call in (*record.first_of_each_shape(name), _telling_call(record.calls[name]))
            }
            for name in (part.name for part in self.compiled)
        }
        self._generation.replay(self._settle, wanted)

    def total_s(self, measurement: Measurement) -> float:
        """Now that full speed is known, fill in each target's compile time and return the total."""
        figures, total_s = measurement.figures, self._applying_s
        compiled = {part.name for part in self.compiled}
        for name in figures.targets.keys() - self.left_eager.keys():
            followed, target = self._followed.laps[name], figures.targets[name]
            steady_s = self._steady_s(name, measurement)
            in_generation_s = sum(start_up_s([lap], steady_s(i)) for i, lap in followed.items())
            timed = self._generation.record.timed_call(name)
            later_s = start_up_s(measurement.warm_up_laps.get(name, ()), steady_s(timed.index))
            later_s += sum(start_up_s(v, steady_s(i)) for i, v in self._first_calls[name].items())
            total_s += later_s + (0 if timed.within else in_generation_s)
            if name in compiled and followed:
                target.compile_s = self._in_compile_s[name] + in_generation_s + later_s
                target.first_call_s = followed[0].seconds
        if figures.outside_targets_ms is not None:
            outside = Lap(self._followed.outside_s, 1)
            total_s += start_up_s([outside], figures.outside_targets_ms / 1000)
        steady = figures.overall_time
        assert steady
        for lap, has_compiled in self._generations:
            excess_s = max(0, lap.seconds - steady.median_ms / 1000)
            total_s += excess_s if has_compiled else start_up_s([lap], steady.median_ms / 1000)
        return total_s

    def _apply(self, examples: dict[str, Any], optional: dict[str, nn.Module]) -> None:
        pipeline, device = self._workload.pipeline, self._workload.device
        calls = {part: _WatchedCalls(copied(examples[part.name])) for part in self._chosen}
        targets = [make_target(pipeline, part, each, device) for part, each in calls.items()]
        # Not before now: importing a compiler can patch torch, and so change the baseline.
        started = time.perf_counter()
        backend = self.backend = StackedBackend.from_factories(self._job.stages)
        if self._job.load_from:
            backend.load(Path(self._job.load_from))
        raised = {}
        counting_s = 0.0

        def count_skipped() -> None:
            nonlocal counting_s
            if backend.has_taken_over:
                raise Unsupported(
                    "what this cache skips cannot be counted while a backend replaces group "
                    "offloading; use cache:extrapolate, or offload = 'model'"
                )
            start = time.perf_counter()
            self._generation.under_cache |= backend.under_cache
            self.skipped_share = skipped_share(self._generation)
            counting_s = time.perf_counter() - start

        backend.after_cache = count_skipped

        def timed(
            compile_target: Callable[[Target], Callable[..., Any]], target: Target
        ) -> Callable[..., Any]:
            start = time.perf_counter()
            try:
                return compile_target(target)
            except Exception as error:
                if target.name not in optional:
                    raise
                traceback.print_exc()
                raised[target.name] = error.with_traceback(None)
                return target.forward
            finally:
                self._in_compile_s[target.name] += time.perf_counter() - start

        for stage in backend.stages.values():
            stage.compile = partial(timed, stage.compile)  # type: ignore[method-assign]
        spare = implicit_targets(self._chosen, self._job.targets, self._workload.step)
        with autocast_of(self._first_recording, device):
            self.left_eager = backend.apply(pipeline, self._chosen, targets, optional, spare)
        self._generation.under_cache |= backend.under_cache
        if backend.skipped_flops and self._job.tolerance is None:
            raise BenchError("it sets skipped_flops, so its spec must say skips_work = True")
        self._generation.skipped_flops |= backend.skipped_flops
        if "cache" in backend.stages and not backend.under_cache:
            self.skipped_share = 0
        was_read = any(each.was_read for each in calls.values())
        for declared in (stage.needs_example for stage in backend.stages.values()):
            self.needs_example |= was_read if declared is None else declared
        synchronize(device)
        self._applying_s = time.perf_counter() - started - counting_s
        # The targets themselves would keep freed weights alive.
        self.notes = {target.name: target.notes for target in targets}
        self.warnings += dict.fromkeys(each for target in targets for each in target.warnings)
        self.graphs = sum(target.graphs for target in targets)
        for name, error in raised.items():
            self._leave_eager(name, error, optional[name])

    def _leave_eager(self, name: str, error: Exception, original: nn.Module) -> None:
        """The attempt is no part of the compile time, since the deploy lines leave it out."""
        self.backend.patches.split_off(original).undoing()()
        self._applying_s -= self._in_compile_s[name]
        self.left_eager[name] = reason_of(error)

    def _settle(self, call: TargetCall, expected: RecordedCall) -> None:
        name, record = call.name, self._generation.record
        work = FreshCalls(call.function, call.inputs)
        stopwatch = Stopwatch(self._workload.device, prepare=work.prepare)
        can_repeat = self._generation.can_repeat(name)
        laps = stopwatch.call_until_compiled(work) if can_repeat else []
        self._first_calls[name][call.index] = laps
        if expected is _telling_call(record.calls[name]):
            work.prepare(3)
            self._prove_compiled(name, work, expected.layer_runs)
            if can_repeat and not _output_survives(work):
                self.warnings.append(f"the next call of {name} overwrites its output")

    def _prove_compiled(self, name: str, work: FreshCalls, eager_runs: int) -> None:
        if name not in self.backend.layers:
            return
        runs = self.backend.layers[name].count(work)
        share = self.eager_shares[name] = min(1.0, runs / eager_runs) if eager_runs else None
        if share == 1:
            problem = f"{name} was not compiled: every layer of it ran eagerly"
            if self.backend.compiler and self.backend.compiler.must_compile:
                raise BenchError(f"{problem}; is a variable such as TORCHDYNAMO_DISABLE set?")
            self.warnings.append(problem)

    def _steady_s(self, name: str, measurement: Measurement) -> Callable[[int], float]:
        """The time of the call with each index, once nothing compiles."""
        timing, runs = measurement.figures.targets[name].time, measurement.calls_ms.get(name, ())
        least_ms = max(timing.median_ms, timing.wall_ms or 0) if timing else float("inf")

        def steady_s(index: int) -> float:
            times = [calls[index] for calls in runs if index < len(calls)]
            if name in self._generation.skipping_targets:  # each generation may skip others
                times = [max(calls) for calls in runs]
            return max(median(times) if times else 0, least_ms) / 1000

        return steady_s


class _WatchedCalls(list[Call]):
    was_read = False

    def __iter__(self) -> Iterator[Call]:
        self.was_read = True
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.was_read = True
        return super().__getitem__(index)


def hit_recompile_limit(error: BaseException) -> bool:
    return type(error).__name__ == "FailOnRecompileLimitHit"


def reason_of(error: Exception) -> str:
    return RECOMPILE_LIMIT if hit_recompile_limit(error) else summarise(error)


def _telling_call(calls: list[RecordedCall]) -> RecordedCall:
    """A call may only pass its input through, and then proves nothing."""
    return min(calls, key=lambda call: (not call.layer_runs, call.leaves_state))


def _output_survives(work: FreshCalls) -> bool:
    """CUDA graphs write each result into the same memory, unless the backend copies it."""
    first = tensors_in(work())
    kept = [tensor.clone() for tensor in first]
    work()
    try:
        return all(map(same, first, kept))
    except RuntimeError:  # Inductor poisons the outputs that it has overwritten
        return False

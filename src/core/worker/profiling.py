"""Trace the workload as it now stands, after all timing is done."""

import gzip
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ..files import read_json
from ..models.tensors import synchronize
from ..protocol import TRACE_FILE
from ..results.figures import Incident, Profile
from .diagnosis import incident_at, tallied
from .fresh import FreshCalls
from .generation import Generation
from .intercept import TargetCall
from .record import RecordedCall
from .traces import breakdown

_STEPS = 3
_STEPS_LABEL = f"{_STEPS} steps"


def take_profile(generation: Generation, count: int, folder: Path) -> Profile:
    """Of a few steps alone, and then of `count` generations."""
    workload, on_gpu = generation.workload, generation.workload.device.type == "cuda"
    runs = [f"generation {number + 1}" for number in range(count)]

    def trace_steps(call: TargetCall, _: RecordedCall) -> None:
        step = FreshCalls(call.function, call.inputs)
        step.prepare(1 + _STEPS)
        step()  # the profiler's own start-up
        with _label(_STEPS_LABEL, workload.device):
            for _step in range(_STEPS):
                step()

    def labelled(call: TargetCall) -> Any:
        with record_function(call.name):
            return call.proceed()

    with profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    ) as profiler:
        generation.replay(trace_steps, generation.timed_calls([workload.step]))
        for run in runs:
            with _label(run, workload.device):
                generation.run(labelled)

    plain = (folder / TRACE_FILE).with_suffix("")
    profiler.export_chrome_trace(str(plain))
    events = read_json(plain)["traceEvents"]
    (folder / TRACE_FILE).write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1))
    plain.unlink()
    steps = breakdown(events, _STEPS_LABEL, _STEPS, on_gpu)
    whole = breakdown(events, runs[-1], 1, on_gpu)
    if not steps.top_kernels and on_gpu:
        raise RuntimeError("the profiler saw no kernel; does another tool hold CUPTI?")
    return Profile(
        step_ms=steps.total_ms,
        groups_ms=steps.groups_ms,
        idle_ms=steps.idle_ms,
        top_kernels=steps.top_kernels,
        generation_ms=whole.total_ms,
        generation_idle_ms=whole.idle_ms,
        syncs=find_syncs(workload.generate) if on_gpu else None,
    )


def find_syncs(work: Callable[[], object]) -> list[Incident]:
    """Where the host waits for the GPU, by the innermost line outside torch and the harness."""
    with _warnings_located("synchronizing CUDA operation") as found:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sorted(tallied(found), key=lambda incident: -incident.count)


@contextmanager
def _warnings_located(phrase: str) -> Iterator[list[Incident]]:
    found: list[Incident] = []
    not_the_cause = (
        f"{Path(torch.__file__).parent}/",
        inspect.getfile(warnings.formatwarning),
        __file__,
    )

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if phrase in str(message):
            stack = reversed(traceback.extract_stack())
            frame = next(frame for frame in stack if not frame.filename.startswith(not_the_cause))
            found.append(incident_at("the host waits", frame.filename, frame.lineno or 0))

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        yield found


@contextmanager
def _label(name: str, device: torch.device) -> Iterator[None]:
    synchronize(device)
    with record_function(name):
        yield
        synchronize(device)

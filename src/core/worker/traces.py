"""Sum up a trace of torch's profiler: kernel time by group, and the GPU's idle time."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import BenchError
from ..results.figures import KERNEL_GROUPS, Kernel, KernelGroup

Event = dict[str, Any]

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cuda_runtime", "cuda_driver")
_LAUNCH = re.compile(r"LaunchKernel")
_TOP_KERNELS = 10
_LONGEST_NAME = 160
# The first match counts. Inductor names a pointwise kernel after its neighbours, such as
# triton_poi_fused_addmm_gelu, and convolution and attention kernels often have "gemm" in theirs.
_PATTERNS: dict[KernelGroup, str] = {
    "rest": r"^triton_(poi|red|per|for|spl)_|cpp_fused(?!.*micro_gemm)|^Mem(cpy|set)",
    "attention": r"^(?!triton_tem_).*(attention|flash|fmha|sdpa|attn)|flex_(attention|decoding)",
    "convolution": r"conv(?!ert)|fprop|dgrad|implicit_gemm|nchwToNhwc|nhwcToNchw",
    "matmul": r"gemm|gemv|nvjet|matmul|cublas|splitk|linear(?<!bilinear)(?<!trilinear)"
    r"|(\b|_)(add|b|baddb)?mm(\b|_)|^triton_tem_",
}


class Span(NamedTuple):
    name: str
    group: KernelGroup
    start_us: float
    length_us: float


@dataclass(frozen=True)
class Breakdown:
    """Of one of the calls that a label covers."""

    total_ms: float
    groups_ms: dict[KernelGroup, float]
    idle_ms: float | None
    top_kernels: list[Kernel]


def group_of(name: str) -> KernelGroup | None:
    return next((g for g, pattern in _PATTERNS.items() if re.search(pattern, name, re.I)), None)


def breakdown(events: Sequence[Event], label: str, calls: int, on_gpu: bool) -> Breakdown:
    """The label must begin and end with the device idle."""
    window = next(e for e in events if e.get("cat") == "user_annotation" and e["name"] == label)
    start, end = window["ts"], window["ts"] + window["dur"]
    inside = [e for e in events if e.get("ph") == "X" and start <= e["ts"] <= end]
    if on_gpu and (missing := _missing_kernels(inside, events)):
        raise BenchError(f"the profiler dropped {missing} kernels of {label}; try fewer --steps")
    spans = list(_kernels(inside) if on_gpu else _operators(inside, window["tid"]))
    to_ms = 1 / 1000 / calls
    lengths: dict[tuple[str, KernelGroup], list[float]] = defaultdict(list)
    groups = dict.fromkeys(KERNEL_GROUPS, 0.0)
    for span in spans:
        lengths[span.name[:_LONGEST_NAME], span.group].append(span.length_us)
        groups[span.group] += span.length_us * to_ms
    kernels = [
        Kernel(name=name, group=group, ms=sum(each) * to_ms, calls=len(each) / calls)
        for (name, group), each in lengths.items()
    ]
    kernels.sort(key=lambda kernel: -kernel.ms)
    total_ms = window["dur"] * to_ms
    if not on_gpu:  # Python between the operators is work too, and so are unlabelled kernels
        groups["rest"] += total_ms - sum(groups.values())
    idle_ms = total_ms - _busy_us(spans) * to_ms if on_gpu else None
    return Breakdown(total_ms, groups, idle_ms, kernels[:_TOP_KERNELS])


def _missing_kernels(inside: Sequence[Event], events: Sequence[Event]) -> int:
    """Launches with no kernel in the trace, whose time would otherwise pass for idle time."""
    ran = {e["args"].get("correlation") for e in events if e.get("cat") == "kernel"}
    launches = (e for e in inside if e.get("cat") in _ON_HOST and _LAUNCH.search(e["name"]))
    return sum(launch["args"].get("correlation") not in ran for launch in launches)


def _kernels(events: Sequence[Event]) -> Iterator[Span]:
    """The operator that launched a kernel says more than its name: a 1x1 convolution is a GEMM."""
    operators = {
        e["args"].get("External id"): e["name"] for e in events if e.get("cat") == "cpu_op"
    }
    operators.pop(None, None)
    for event in (event for event in events if event.get("cat") in _ON_GPU):
        by_name = group_of(event["name"])
        by_operator = group_of(operators.get(event["args"].get("External id"), ""))
        group = by_name if by_name == "rest" else by_operator or by_name
        yield Span(event["name"], group or "rest", event["ts"], event["dur"])


def _operators(events: Sequence[Event], thread: object) -> Iterator[Span]:
    """Each outermost operator once, with all that it calls."""
    operators = [e for e in events if e.get("cat") == "cpu_op" and e["tid"] == thread]
    covered_until = -math.inf
    for event in sorted(operators, key=lambda e: (e["ts"], -e["dur"])):
        if event["ts"] >= covered_until and re.match(r"\w+::", event["name"]):
            covered_until = event["ts"] + event["dur"]
            yield Span(event["name"], group_of(event["name"]) or "rest", event["ts"], event["dur"])


def _busy_us(spans: Sequence[Span]) -> float:
    """Kernels on several streams overlap, so their union and not their sum."""
    busy, reached = 0.0, -math.inf
    for span in sorted(spans, key=lambda span: span.start_us):
        end = span.start_us + span.length_us
        busy += max(0, end - max(span.start_us, reached))
        reached = max(reached, end)
    return busy

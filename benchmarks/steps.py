"""One step of a workload's denoiser under `optimize`. Prints a line of JSON for each backend.

The backends take turns in one process, and the first is the one that the others are held against.
A name that ends in `-graphs` is that backend with the option `cuda_graphs`.
"""

import argparse
import copy
import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pkgutil import resolve_name
from statistics import median
from typing import Any

import torch

from bench_backends import optimize
from bench_backends.backends.fused.backend import ANY_MODEL
from bench_backends.core.registry import Registry
from bench_backends.core.worker.timing import Stopwatch
from bench_backends.toolkit.models import tensors_in
from bench_backends.toolkit.pipelines.parts import modules_of

Step = Callable[[], Any]


class _Seen(BaseException):
    """A modular pipeline would log an `Exception`."""


def usual_call(workload: Any) -> dict[str, Any]:
    """The first of the second step, since a first step may fill a cache."""
    calls: list[dict[str, Any]] = []

    def note(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        calls.append(kwargs)
        if not torch.equal(calls[0]["timestep"], kwargs["timestep"]):
            raise _Seen

    model = workload.pipeline.transformer
    with model.register_forward_pre_hook(note, with_kwargs=True), suppress(_Seen):
        workload.generate()
    return calls[-1]


def error(got: Any, expected: Any) -> float:
    pairs = zip(tensors_in(got), tensors_in(expected), strict=True)
    return max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs)


def rivals_for(given: argparse.Namespace) -> dict[str, tuple[Step, dict[str, float]]]:
    """Each backend's step, with its distance from eager's and the time to its second call."""
    spec = Registry().workload(given.workload)
    options = spec.options(**{**spec.defaults, "text_encoders": False, **given.options})
    workload = resolve_name(spec.factory)(options, given.device, torch.bfloat16)
    call, eager, rivals = usual_call(workload), workload.pipeline, {}
    expected, names = eager.transformer(**call), given.backends.split(",")
    shared = {id(part): part for name, part in modules_of(eager).items() if name != "transformer"}
    for name in reversed(names):
        pipeline = eager if name == names[0] else copy.deepcopy(eager, dict(shared))
        start = time.perf_counter()
        step = partial(pipeline.transformer, **call)
        graphs = {"cuda_graphs": True, "example": step} if name.endswith("-graphs") else {}
        optimize(pipeline, name.removesuffix("-graphs"), targets=["transformer"], **graphs)
        off = max(error(step(), expected) for _ in range(2))
        rivals[name] = step, {"error": off, "set_up_s": time.perf_counter() - start}
    return {name: rivals[name] for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="krea2")
    parser.add_argument("--backends", default=f"inductor-regional,fused,fused-fp8,{ANY_MODEL}")
    parser.add_argument("--options", type=json.loads, default={}, help="the workload's, as JSON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.6, help="of each turn")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    given = parser.parse_args()
    torch.set_grad_enabled(False)

    rivals, watch = rivals_for(given), Stopwatch(given.device)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _, (name, (step, _)) in product(range(given.rounds), rivals.items()):
        calls = max(1, round(given.seconds / watch.lap(step, 1).per_call_s / 2))
        watch.lap(step, calls)  # the card's clock settles under this backend's load
        times[name].append(watch.lap(step, calls).per_call_s)
    is_gpu, first = given.device.type == "cuda", median(next(iter(times.values())))
    facts = {"card": torch.cuda.get_device_name(given.device) if is_gpu else "cpu"}
    facts |= {"workload": given.workload, "options": given.options}
    for name, (_, figures) in rivals.items():
        figures |= {"step_ms": 1000 * median(times[name]), "speedup": first / median(times[name])}
        rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
        print(json.dumps(facts | {"backend": name} | rounded), flush=True)


if __name__ == "__main__":
    main()

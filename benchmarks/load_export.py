"""How soon an export starts in a new process, and whether it is right with other weights."""

import argparse
import gc
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import torch

from bench_backends import Call, optimize
from bench_backends.core.models.capture import recording
from bench_backends.core.registry import Registry
from bench_backends.core.worker.distance import distance
from bench_backends.core.worker.reference import float32_arithmetic, in_float32
from bench_backends.core.worker.timing import Stopwatch

OTHER_SEED = 7  # a run's weights come from seed 0


def build(given: argparse.Namespace) -> Any:
    spec = Registry().workload(given.workload)
    chosen = {"seed": OTHER_SEED, "steps": 4, "depth": given.depth}
    options = spec.options(**{**spec.defaults, **spec.fixed, **chosen})
    return resolve_name(spec.factory)(options, given.device, torch.bfloat16)


def time_two_generations(workload: Any) -> list[Call]:
    """Returns some of the transformer's calls."""
    stopwatch = Stopwatch(workload.device)
    with recording({"step": (workload.pipeline.transformer, "forward")}) as seen:
        first_s = stopwatch.lap(workload.generate).seconds
    second_s = stopwatch.lap(workload.generate).seconds
    print(f"first generation {first_s:.2f} s, second {second_s:.2f} s")
    return seen["step"].calls


def outputs_of(workload: Any, calls: Sequence[Call]) -> list[torch.Tensor]:
    return [workload.pipeline.transformer(*args, **kwargs)[0] for args, kwargs in calls]


def relative_error(outputs: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> float:
    return max(distance(*pair).overall for pair in zip(outputs, references, strict=True))


def start_from_export(given: argparse.Namespace) -> tuple[list[Call], list[torch.Tensor]]:
    """On a model that has never run, as in a deployment."""
    workload = build(given)
    load = Stopwatch(given.device).lap(lambda: optimize(workload.pipeline, saved=given.export))
    print(f"optimize: {load.seconds:.2f} s")
    calls = time_two_generations(workload)
    return calls, outputs_of(workload, calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="a folder from `bench-backends export`, in bfloat16")
    parser.add_argument("--workload", default="flux-dev")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    given = parser.parse_args()
    torch.set_grad_enabled(False)

    calls, outputs = start_from_export(given)
    gc.collect()  # two models may not fit
    eager = build(given)
    with float32_arithmetic(given.device):
        references = outputs_of(eager, [*map(in_float32, calls)])
    error = relative_error(outputs, references)
    eager_error = relative_error(outputs_of(eager, calls), references)
    print(f"a step's error against float32: {error:.4f}, and eager's {eager_error:.4f}")


if __name__ == "__main__":
    main()

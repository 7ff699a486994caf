"""What the guard against a changed model costs a step of full-size FLUX."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from statistics import median

import torch

from bench_backends import optimize
from bench_backends.core.models.capture import recording
from bench_backends.core.registry import Registry

ROUNDS = 7
STEPS = 2


def step_ms(step: Callable[[], object], waits: bool) -> float:
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
        if waits:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS * 1000


@torch.no_grad()
def main(backend: str) -> None:
    spec = Registry().workload("flux-dev")
    options = spec.options(**{**spec.defaults, **spec.fixed, "steps": 1, "text_encoders": False})
    workload = resolve_name(spec.factory)(options, torch.device("cuda"), torch.bfloat16)
    model = workload.pipeline.transformer
    with recording({"step": (model, "forward")}) as seen:
        workload.generate()
    args, kwargs = seen["step"].calls[0]
    guarded = optimize(model, backend, example=kwargs).forward
    steps = [partial(each, *args, **kwargs) for each in (guarded, guarded.__wrapped__)]
    for waits in (False, True):
        rounds = [[step_ms(step, waits) for step in steps] for _ in range(ROUNDS)]
        with_guard, without = map(median, zip(*rounds, strict=True))
        host = "waits after each step" if waits else "runs ahead"
        print(f"{backend}, host {host}: {with_guard:.2f} ms, and {without:.2f} ms unguarded")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    main(parser.parse_args().backend)

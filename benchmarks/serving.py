"""What LoRAs and streamed blocks cost a fused denoiser. Prints a line of JSON for each figure."""

import argparse
import copy
import gc
import json
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from statistics import median
from typing import Any

import torch
from torch import nn

from bench_backends import optimize
from bench_backends.core.models.capture import recording
from bench_backends.core.registry import Registry
from bench_backends.core.worker.timing import Stopwatch
from bench_backends.kernels import architectures
from bench_backends.toolkit.fused.dense import stored_weight

RANK = 32
ROUNDS = 3


class Bench:
    def __init__(self, given: argparse.Namespace) -> None:
        spec = Registry().workload(given.workload)
        chosen = {"steps": 1, "depth": given.depth, "text_encoders": False}
        chosen |= dict.fromkeys(("height", "width"), given.side) if given.side else {}
        options = spec.options(**{**spec.defaults, **spec.fixed, **chosen})
        workload = resolve_name(spec.factory)(options, given.device, torch.bfloat16)
        self.given, self.eager = given, workload.pipeline.transformer
        with recording({"step": (self.eager, "forward")}) as seen:
            workload.generate()
        self._call, self._stopwatch = seen["step"].calls[0], Stopwatch(given.device)

    def step(self, model: nn.Module) -> object:
        return model(*self._call.args, **self._call.kwargs)

    def fused(self, backend: str, **options: Any) -> Any:
        model = optimize(copy.deepcopy(self.eager), backend, **options)
        self.step(model)
        return model

    def seconds(self, work: Callable[[], object], calls: int = 1) -> float:
        return self._stopwatch.lap(work, calls).per_call_s

    def in_turns(self, rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        """The median in ms of each, under sustained load."""
        calls = {
            k: max(1, round(self.given.lap / self.seconds(work))) for k, work in rivals.items()
        }
        laps = [{k: self.seconds(w, calls[k]) for k, w in rivals.items()} for _ in range(ROUNDS)]
        return {name: 1000 * median(lap[name] for lap in laps) for name in rivals}

    def say(self, **figures: Any) -> None:
        device, figures = self.given.device, {k: _rounded(v) for k, v in figures.items()}
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        facts = {"card": card, "workload": self.given.workload, "depth": self.given.depth}
        print(json.dumps(facts | {"hopper": not self.given.without_hopper} | figures), flush=True)


def loras(bench: Bench, backend: str) -> None:
    """The next LoRA costs us what its first step takes beyond a later one."""
    plain, adapted = bench.fused(backend), bench.fused(backend)
    loads_s, firsts_s = [], []
    for number in range(1 + ROUNDS):
        if number:
            adapted.unload_lora()
        weights = _lora_for(bench.eager)
        loads_s.append(bench.seconds(partial(adapted.load_lora_adapter, weights, prefix=None)))
        firsts_s.append(bench.seconds(partial(bench.step, adapted)))
    ms = bench.in_turns(
        {k: partial(bench.step, m) for k, m in [("plain", plain), ("lora", adapted)]}
    )
    bench.say(
        backend=backend,
        step_ms=ms["plain"],
        step_with_lora_ms=ms["lora"],
        lora_cost=ms["lora"] / ms["plain"] - 1,
        first_lora_adds_s=firsts_s[0] - ms["lora"] / 1000,
        next_lora_adds_s=median(firsts_s[1:]) - ms["lora"] / 1000,
        diffusers_loading_s=median(loads_s[1:]),
    )


def offload(bench: Bench, backend: str) -> None:
    device = bench.given.device
    resident, streamed = bench.fused(backend), bench.fused(backend, offload=True)
    by_diffusers = copy.deepcopy(bench.eager)
    by_diffusers.enable_group_offload(
        device, num_blocks_per_group=1, use_stream=device.type == "cuda"
    )
    bench.step(by_diffusers)  # which finds the order of the blocks
    weights = [*map(stored_weight, _block_linears(streamed).values())]
    on_host = [each for each in weights if each.device.type == "cpu"]
    models = {"resident": resident, "streamed": streamed, "diffusers": by_diffusers}
    rivals: dict[str, Callable[[], object]] = {k: partial(bench.step, m) for k, m in models.items()}
    rivals["copy"] = lambda: [
        each.to(device, non_blocking=True, copy=True).shape for each in on_host
    ]
    ms = bench.in_turns(rivals)
    bench.say(
        backend=backend,
        **{f"{name}_ms": time for name, time in ms.items()},
        over_its_floor=ms["streamed"] / max(ms["resident"], ms["copy"]),
        speedup_over_diffusers=ms["diffusers"] / ms["streamed"],
    )


def speed(bench: Bench, backend: str) -> None:
    models = {"eager": bench.eager, "fused": bench.fused(backend)}
    ms = bench.in_turns({name: partial(bench.step, model) for name, model in models.items()})
    bench.say(
        backend=backend,
        eager_ms=ms["eager"],
        step_ms=ms["fused"],
        speedup=ms["eager"] / ms["fused"],
    )


def _block_linears(model: nn.Module) -> dict[str, nn.Linear]:
    lists = tuple(name for name, each in model.named_children() if type(each) is nn.ModuleList)
    layers = model.named_modules()
    return {k: each for k, each in layers if k.startswith(lists) and isinstance(each, nn.Linear)}


def _lora_for(model: nn.Module) -> dict[str, torch.Tensor]:
    """On the host, as from a file."""
    weights = {}
    for path, layer in _block_linears(model).items():
        shapes = {"A": (RANK, layer.in_features), "B": (layer.out_features, RANK)}
        for name, shape in shapes.items():
            drawn = torch.randn(shape, device=layer.weight.device) * 0.3 * shape[1] ** -0.5
            weights[f"{path}.lora_{name}.weight"] = drawn.bfloat16().cpu()
    return weights


def _rounded(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    subjects = {each.__name__: each for each in (loras, offload, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=subjects)
    parser.add_argument("--workload", default="flux2-klein")
    parser.add_argument("--backends", default="fused,fused-fp8,fused-int8")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--side", type=int, help="the picture's, if not the workload's own")
    parser.add_argument("--lap", type=float, default=1.0, help="seconds of each turn")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--without-hopper", action="store_true", help="as on any other card")
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    if given.without_hopper:
        architectures.BY_CAPABILITY.clear()
    bench = Bench(given)
    for subject in given.subjects:
        for backend in given.backends.split(","):
            subjects[subject](bench, backend)
            gc.collect()  # an optimized model is in a cycle


if __name__ == "__main__":
    main()

"""Whole requests under `optimize`, each with a new prompt. Prints a line of JSON for each backend.

The backends take turns in one process, and the first is the one that the others are held against.
"""

import argparse
import copy
import json
from collections import defaultdict
from functools import partial, wraps
from itertools import count, product
from pkgutil import resolve_name
from statistics import median
from typing import Any

import torch
from PIL import Image

from bench_backends import optimize
from bench_backends.core.registry import Registry
from bench_backends.core.worker.timing import Stopwatch
from bench_backends.toolkit.pipelines.call import BATCH_ARGUMENTS

WARM_UP_WORDS = (0, 40, 80)
"""Until a compiler has made the prompt's length dynamic."""


class Rival:
    """A pipeline under one backend, with the GPU's time for the last call of each of its parts."""

    def __init__(self, pipeline: Any, arguments: dict[str, Any], batch: int) -> None:
        self._pipeline, self._arguments, self._batch = pipeline, arguments, batch
        self._device, self._numbers = pipeline.device, count(1)
        self._events: dict[str, list[torch.cuda.Event]] = {}
        self.times_ms: dict[str, list[float]] = defaultdict(list)
        if self._device.type == "cuda":
            self._watch("step", pipeline.transformer, "forward")
            self._watch("decode", pipeline.vae, "decode")

    def request(self, more_words: int | None = 0) -> None:
        """With None, the prompt also has a new length."""
        number = next(self._numbers)
        more_words = number if more_words is None else more_words
        words = (" and" * (more_words + 5 * sample) for sample in range(self._batch))
        prompts = [f"a cat {chr(ord('a') + number % 26)}{each}" for each in words]
        generator = torch.Generator(self._device).manual_seed(number)
        self._pipeline(**self._arguments | {"prompt": prompts}, generator=generator)

    def take_turn(self, calls: int, has_new_lengths: bool) -> None:
        request = partial(self.request, None if has_new_lengths else 0)
        if calls > 1:
            request()  # the card's clock settles under this backend's load
        ms = 1000 * Stopwatch(self._device).lap(request, calls).per_call_s
        self.times_ms["new_length" if has_new_lengths else "request"].append(ms)
        for name, (start, end) in () if has_new_lengths else self._events.items():
            self.times_ms[name].append(start.elapsed_time(end))

    def _watch(self, name: str, module: Any, method: str) -> None:
        events = self._events[name] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        own = getattr(module, method)

        @wraps(own)
        def watched(*args: Any, **kwargs: Any) -> Any:
            events[0].record()
            output = own(*args, **kwargs)
            events[1].record()
            return output

        setattr(module, method, watched)


def rivals_for(given: argparse.Namespace) -> dict[str, Rival]:
    """The text encoders share their weights, so that large models fit side by side."""
    spec = Registry().workload(given.workload)
    options = spec.options(**{**spec.defaults, **spec.fixed, **given.options})
    workload = resolve_name(spec.factory)(options, given.device, torch.bfloat16)
    eager, arguments = workload.pipeline, workload.arguments(other=False)
    arguments |= {name: 1 for name in BATCH_ARGUMENTS if name in arguments}
    if given.edit:
        arguments["image"] = Image.effect_noise((options.width, options.height), 50).convert("RGB")
    encoders = (v for k, v in eager.components.items() if k.startswith("text_encoder") and v)
    shared = {id(weight): weight for each in encoders for weight in each.parameters()}
    first, *others = given.backends.split(",")
    pipelines = {name: optimize(copy.deepcopy(eager, dict(shared)), name) for name in others}
    pipelines = {first: optimize(eager, first)} | pipelines
    rivals = {name: Rival(each, arguments, options.batch) for name, each in pipelines.items()}
    for rival, words in product(rivals.values(), WARM_UP_WORDS if given.new_lengths else (0, 0)):
        rival.request(words)
    return rivals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="flux2-klein")
    parser.add_argument("--backends", default="inductor-regional,fused,fused-fp8")
    parser.add_argument(
        "--options",
        type=json.loads,
        default={},
        help='the workload\'s, as JSON. With {"batch": 4}, the prompts have four lengths',
    )
    parser.add_argument("--new-lengths", action="store_true", help="time those too")
    parser.add_argument("--edit", action="store_true", help="give the pipeline a picture too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=3, help="in each turn")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    given = parser.parse_args()
    torch.set_grad_enabled(False)

    rivals = rivals_for(given)
    for _, has_new_lengths, rival in product(
        range(given.rounds), sorted({False, given.new_lengths}), rivals.values()
    ):
        rival.take_turn(given.calls, has_new_lengths)
    is_gpu, first = given.device.type == "cuda", next(iter(rivals.values()))
    facts: dict[str, Any] = {"card": torch.cuda.get_device_name(given.device) if is_gpu else "cpu"}
    facts |= {"workload": given.workload, "options": given.options, "edit": given.edit}
    for name, rival in rivals.items():
        figures = {}
        for part, times in rival.times_ms.items():
            figures[f"{part}_ms"] = median(times)
            figures[f"{part}_speedup"] = median(first.times_ms[part]) / median(times)
        rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
        print(json.dumps(facts | {"backend": name} | rounded), flush=True)


if __name__ == "__main__":
    main()

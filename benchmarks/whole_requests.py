"""Whole requests under `optimize`, each with a new prompt. Prints a line of JSON for each backend.

The backends take turns in one process, and the first is the one that the others are held against.
"""

import argparse
import copy
import json
from collections.abc import Callable
from itertools import count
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

Request = Callable[[int, int], object]
"""Takes a number for its words, and how many more words it has than the shortest."""


def requests_by_backend(given: argparse.Namespace) -> dict[str, Request]:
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

    def request_under(backend: str) -> Request:
        pipeline = optimize(copy.deepcopy(eager, dict(shared)), backend)

        def request(number: int, more_words: int) -> object:
            words = (" and" * (more_words + 5 * sample) for sample in range(options.batch))
            prompts = [f"a cat {chr(ord('a') + number % 26)}{each}" for each in words]
            generator = torch.Generator(given.device).manual_seed(number)
            return pipeline(**arguments | {"prompt": prompts}, generator=generator)

        for words in WARM_UP_WORDS:
            request(0, words)
        return request

    return {backend: request_under(backend) for backend in given.backends.split(",")}


def median_ms(
    requests: dict[str, Request], given: argparse.Namespace, has_new_lengths: bool
) -> dict[str, float]:
    stopwatch, laps = Stopwatch(given.device), {name: list[float]() for name in requests}
    numbers = {name: count(1) for name in requests}
    for _ in range(given.rounds):
        for name, request in requests.items():

            def next_request(name: str = name, request: Request = request) -> None:
                number = next(numbers[name])
                request(number, number if has_new_lengths else 0)

            next_request()  # the card's clock settles under this backend's load
            laps[name].append(1000 * stopwatch.lap(next_request, given.calls).per_call_s)
    return {name: median(each) for name, each in laps.items()}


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
    parser.add_argument("--edit", action="store_true", help="give the pipeline a picture too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=3, help="in each turn")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    given = parser.parse_args()
    torch.set_grad_enabled(False)

    requests = requests_by_backend(given)
    same, new = (median_ms(requests, given, each) for each in (False, True))
    is_gpu, first = given.device.type == "cuda", next(iter(requests))
    facts: dict[str, Any] = {"card": torch.cuda.get_device_name(given.device) if is_gpu else "cpu"}
    facts |= {"workload": given.workload, "options": given.options, "edit": given.edit}
    for name in requests:
        figures = {"request_ms": same[name], "speedup": same[first] / same[name]}
        figures |= {"new_length_ms": new[name], "new_length_speedup": new[first] / new[name]}
        rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
        print(json.dumps(facts | {"backend": name} | rounded), flush=True)


if __name__ == "__main__":
    main()

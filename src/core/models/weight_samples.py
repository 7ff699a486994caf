"""Notice writes to weights that torch does not count, such as peft's through `.data`."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice

import torch
from torch import Tensor

_COUNT = 64
_STEPS = 64.618  # no round number, so that the samples line up with no dimension


class WeightSamples:
    """A few values of each weight. Reading them whole would cost a large model 5 % of a step."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._expected: dict[str, Tensor] = {}
        self._groups: list[tuple[dict[str, Tensor], Tensor]] = []
        for views in _grouped_views(weights):
            values = _gathered(views).cpu().split([len(view) for view in views.values()])
            self._expected.update(zip(views, values, strict=True))
        self.bind(weights)

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Read these tensors from now on. That keeps their memory alive."""
        known = {name: weight for name, weight in weights.items() if name in self._expected}
        self._groups = [
            (views, torch.cat([self._expected[name] for name in views]))
            for views in _grouped_views(known)
        ]

    def start(self) -> Callable[[], Iterator[str]]:
        """Returns a function that names the changed weights, to call once work is queued.

        It reads on a stream of its own, and so waits only for what was queued before now.
        """
        groups = self._groups
        gpus = {each.device for views, _ in groups for each in islice(views.values(), 1)}
        streams = {gpu: _side_stream(gpu) for gpu in gpus if gpu.type == "cuda"}
        for gpu, stream in streams.items():
            stream.wait_stream(torch.cuda.current_stream(gpu))

        def changed_weights() -> Iterator[str]:
            for views, expected in groups:
                stream = streams.get(next(iter(views.values())).device)
                with torch.cuda.stream(stream) if stream else nullcontext():
                    values = _gathered(views).cpu()
                if not torch.equal(values, expected):
                    found = zip(views, values.split([*map(len, views.values())]), strict=True)
                    yield from (k for k, each in found if not torch.equal(each, self._expected[k]))

        return changed_weights


@functools.cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu, priority=-1)


def _grouped_views(weights: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """One `cat` can read each group."""
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        if weight.numel() and not weight.is_meta:
            groups[weight.device, weight.dtype][name] = _spread_over(weight.detach())
    return list(groups.values())


def _spread_over(weight: Tensor) -> Tensor:
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    dimensions = zip(weight.shape, weight.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    step = int(span / _STEPS) | 1
    return weight.as_strided((min(_COUNT, (span - 1) // step + 1),), (step,))


def _gathered(views: Mapping[str, Tensor]) -> Tensor:
    return torch.cat(list(views.values())).float().nan_to_num_()

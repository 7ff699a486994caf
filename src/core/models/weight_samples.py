"""Notice writes to weights that torch does not count, such as peft's through `.data`."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

_COUNT = 64
_STEPS = 64.618  # no round number, so that the samples line up with no dimension


class WeightSamples:
    """A few values of each weight. Reading them whole would cost a large model 5 % of a step."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._expected: dict[str, Tensor] = {}
        for views in _grouped_views(weights):
            self._expected.update(_by_name(views, _gathered(views)))

    def changed(
        self, weights: Mapping[str, Tensor], stream: torch.cuda.Stream | None = None
    ) -> Iterator[str]:
        known = {name: weight for name, weight in weights.items() if name in self._expected}
        for views in _grouped_views(known):
            with torch.cuda.stream(stream) if stream else nullcontext():
                values = _gathered(views)
            if not torch.equal(values, torch.cat([self._expected[name] for name in views])):
                found = _by_name(views, values).items()
                yield from (k for k, each in found if not torch.equal(each, self._expected[k]))


def stream_at_this_point(device: torch.device) -> torch.cuda.Stream | None:
    """To read on later, without waiting for any work that is queued after now."""
    if device.type != "cuda":
        return None
    _side_stream(device).wait_stream(torch.cuda.current_stream(device))
    return _side_stream(device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _grouped_views(weights: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """One `cat` can read each group. Keeping the views would keep moved weights in memory."""
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    with torch.no_grad():
        for name, weight in weights.items():
            if weight.numel() and not weight.is_meta:
                groups[weight.device, weight.dtype][name] = _spread_over(weight)
    return list(groups.values())


def _spread_over(weight: Tensor) -> Tensor:
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    span = weight.numel()
    if not weight.is_contiguous():
        dimensions = zip(weight.shape, weight.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    step = int(span / _STEPS) | 1
    return weight.as_strided((min(_COUNT, (span - 1) // step + 1),), (step,))


def _gathered(views: Mapping[str, Tensor]) -> Tensor:
    with torch.no_grad():
        return torch.cat(list(views.values())).float().nan_to_num_().cpu()


def _by_name(views: Mapping[str, Tensor], values: Tensor) -> dict[str, Tensor]:
    return dict(zip(views, values.split([*map(len, views.values())]), strict=True))

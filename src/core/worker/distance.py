"""How far one tensor is from another, and sketches that keep that distance in less space."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

PATCH = 64
"""How many neighbouring values are judged together, which shows a fault too faint in each."""

_SIGN_PERIOD = 262_139  # a prime, so that it lines up with no dimension


class Distance(NamedTuple):
    """Relative L2 distances. All are infinite if a value is not finite."""

    overall: float
    local: float
    """Of the worst patch, relative to that patch or to an average one, whichever is larger."""
    peak: float
    """The same for the worst single value. A few wrong pixels hardly move a patch."""


def distance(tensor: Tensor, expected: Tensor) -> Distance:
    if not tensor.numel():
        return Distance(0, 0, 0)
    exact = _flat(expected.to(tensor.device))
    difference = _flat(tensor) - exact
    error, size = _patch_energies(difference), _patch_energies(exact)
    average = size.mean().item() or 1
    rms = math.sqrt(average * len(size) / len(exact))
    found = (
        (error.mean() / average).sqrt(),
        (error / size.clamp(min=average)).max().sqrt(),
        difference.abs_().div_(exact.abs().clamp_(min=rms)).max(),
    )
    return Distance(*(each.item() if each.isfinite() else math.inf for each in found))


def sketch(tensor: Tensor, size: int) -> Tensor:
    """At most `size` values, each the sum of a run of the tensor's with random signs.

    Two sketches are about as far apart as their tensors. Unlike a sample, they miss no value.
    """
    values = _flat(tensor)
    if len(values) <= size:
        return values.clone()
    signs = _signs(values.device)[: len(values)]
    signed = (_in_rows(values, len(signs)) * signs).flatten()[: len(values)]
    return _in_rows(signed, math.ceil(len(values) / size)).sum(1)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _flat(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.detach().flatten().to(real.dtype if real.dtype == torch.float64 else torch.float32)


def _in_rows(values: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _patch_energies(values: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(_in_rows(values, PATCH), dim=1)
    return norms.double().square()


@functools.cache
def _signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (_SIGN_PERIOD,), generator=torch.Generator().manual_seed(0))
    return (bits * 2 - 1).to(device, torch.int8)

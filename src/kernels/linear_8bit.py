"""A linear layer on 8-bit weights and inputs, each with a scale for every row.

Plain PyTorch, so that a compiler can fuse the casts into whatever comes before and after them.
"""

import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
FP8_CAPABILITY = (8, 9)
ALIGNMENT = 16
"""Both sizes of a weight must be multiples of this."""
LARGEST = {FP8: torch.finfo(FP8).max, torch.int8: 127.0}
LONGEST_ROW = 16384
"""The kernels that quantise hold a whole row in registers."""
SMALLEST_SCALE = 1e-12  # a row of zeros must not be divided by zero

_FEWEST_INT8_ROWS = 17  # of cuBLAS
_FEWEST_FAST_OUTPUTS = 2**20
"""cuBLAS splits the long sums of a small product, and has no fast accumulation for that."""
_WIDEST_ROTATION = 128


class Quantised(NamedTuple):
    """Stands for the matrix `values * scales`."""

    values: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, rows: int, width: int, device: torch.device, dtype: torch.dtype = FP8) -> Self:
        return cls(
            torch.empty(rows, width, dtype=dtype, device=device),
            torch.empty(rows, 1, dtype=torch.float32, device=device),
        )


def quantise_rows(x: Tensor, dtype: torch.dtype) -> Quantised:
    peaks = x.abs().amax(dim=1, keepdim=True).float()
    scales = (peaks / LARGEST[dtype]).clamp(min=SMALLEST_SCALE)
    # A compiler may compute `x` again in float32, slightly beyond its rounded peak.
    scaled = (x.float() * scales.reciprocal()).clamp(-LARGEST[dtype], LARGEST[dtype])
    return Quantised((scaled if dtype == FP8 else scaled.round()).to(dtype), scales)


def largest_row_norm(matrix: Quantised) -> Tensor:
    largest: Tensor = (matrix.values.float().norm(dim=1, keepdim=True) * matrix.scales).max()
    return largest


def scaled_linear(
    x: Quantised,
    weight: Quantised,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, in `dtype`."""
    if x.values.dtype == FP8:
        operands = (x.values.contiguous(), weight.values.t(), x.scales, weight.scales.t(), bias)
        is_large = bool(x.values.shape[0] * weight.values.shape[0] >= _FEWEST_FAST_OUTPUTS)
        return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=is_large, out=out)
    rows, values = x.values.shape[0], x.values
    if values.is_cuda and rows < _FEWEST_INT8_ROWS:
        values = functional.pad(values, (0, 0, 0, _FEWEST_INT8_ROWS - rows))
    result = torch._int_mm(values, weight.values.t())[:rows] * x.scales * weight.scales.t()
    result = (result if bias is None else result + bias).to(dtype)
    return result if out is None else out.copy_(result)


def rotation_for(width: int) -> Tensor:
    """An orthogonal matrix, up to a factor of its size, whose entries are all 1 or -1.

    Trained models have a few channels that are far larger than the rest, and int8 would round the
    rest to zero. Rotating inputs and weights alike spreads them out and leaves the product alone.
    """
    hadamard = torch.ones(1, 1, device="cpu")
    while len(hadamard) < _WIDEST_ROTATION and width % (2 * len(hadamard)) == 0:
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard)
    # Without random signs, the mean of an activation would gather in one channel.
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (len(hadamard), 1), generator=generator, device="cpu")
    return hadamard * (2 * signs - 1)


@functools.cache
def rotation_on(device: torch.device, dtype: torch.dtype, width: int) -> Tensor:
    """Kept, since a CUDA graph cannot capture the copy from the host."""
    return rotation_for(width).to(device, dtype)


@functools.cache
def input_rotation(device: torch.device, dtype: torch.dtype, width: int) -> Tensor:
    """A linear layer's. Over its size, so that no sum exceeds its largest term and overflows."""
    rotation = rotation_for(width)
    return (rotation / len(rotation)).to(device, dtype)


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    """Each run of neighbouring columns, times `rotation`."""
    return (x.reshape(-1, rotation.shape[0]) @ rotation).reshape(x.shape)

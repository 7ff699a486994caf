"""A linear layer on 8-bit weights and inputs, each with a scale for every row.

Plain PyTorch, so that a compiler can fuse the casts into whatever comes before and after them.
"""

import functools
import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16
"""Both sizes of a weight must be multiples of this."""
LARGEST = {FP8: torch.finfo(FP8).max, torch.int8: 127.0}
LONGEST_ROW = 16384
"""The kernels that quantise hold a whole row in registers."""
SMALLEST_SCALE = 1e-12  # a row of zeros must not be divided by zero

_FP8_CAPABILITY = (8, 9)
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
    result = int8_product(x.values, weight.values) * x.scales * weight.scales.t()
    result = (result if bias is None else result + bias).to(dtype)
    return result if out is None else out.copy_(result)


def int8_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, in int32."""
    rows = x.shape[0]
    if x.is_cuda and rows < _FEWEST_INT8_ROWS:
        x = functional.pad(x, (0, 0, 0, _FEWEST_INT8_ROWS - rows))
    return torch._int_mm(x, weight.t())[:rows]


@functools.cache
def product_obstacle(device: torch.device, operands: torch.dtype, dtype: torch.dtype) -> str | None:
    """Makes a trial product, since torch and cuBLAS have one for only some cards and dtypes."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"this {device.type}"
    if operands == FP8 and device.type == "cuda":
        if torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
            return f"{name} has no fp8 arithmetic; use int8"
        if dtype == torch.float32:
            return "fp8 needs a model in bfloat16 or float16"
    try:
        with torch.autocast(device.type, enabled=False):
            error = _error_of_a_product(device, operands, dtype)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        return f"a product in {operands} fails on {name}: {str(failure).partition(chr(10))[0]}"
    return None if error < 0.02 else f"a product in {operands} is {error:.2g} off on {name}"


def _error_of_a_product(device: torch.device, operands: torch.dtype, dtype: torch.dtype) -> float:
    size = math.isqrt(_FEWEST_FAST_OUTPUTS) if device.type == "cuda" else ALIGNMENT
    generator = torch.Generator(device).manual_seed(0)
    drawn = torch.randn(2, size, 64, generator=generator, device=device, dtype=dtype)
    x, weight = (quantise_rows(each, operands) for each in drawn)
    bias = drawn[0, :, 0].contiguous()
    expected = (x.values.float() * x.scales) @ (weight.values.float() * weight.scales).T + bias
    return float((scaled_linear(x, weight, bias, dtype) - expected).norm() / expected.norm())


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

"""What kernels do to a tile of products, in registers, before they store it."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

ROWS = gl.constexpr(128)
HALF = gl.constexpr(128)
_GELU_LINEAR = gl.constexpr(math.sqrt(2 / math.pi))
_GELU_CUBIC = gl.constexpr(0.044715 * _GELU_LINEAR.value)


@gluon.jit
def as_floats(y: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(y, layout, assert_trivial=True).to(gl.float32)


@gluon.jit
def scaled(y: gl.tensor, x_scales: gl.tensor, weight_scales: gl.tensor) -> gl.tensor:
    return y * x_scales[:, None] * by_column(weight_scales, y)


@gluon.jit
def load_vector(pointer: gl.tensor, first: gl.tensor, length: gl.tensor) -> gl.tensor:
    """One value for each thread, which is all the registers that can be spared for so long."""
    index = first + gl.arange(0, HALF, gl.BlockedLayout([1], [32], [8], [0]))
    return gl.load(pointer + index, index < length, other=0.0).to(gl.float32)


@gluon.jit
def load_halves(
    pointer: gl.tensor, starts: gl.tuple, length: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    return load_vector(pointer, starts[0], length), load_vector(pointer, starts[1], length)


@gluon.jit
def by_column(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def by_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.constexpr_function
def sector_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's, after one swap between neighbours, so that stores fill whole 32-byte sectors."""
    further = [[0, step] for step in (16, 32, 64) if step < columns]
    threads = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    registers, warps = [[0, 1], [0, 2], [8, 0], *further], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, threads, warps, [], [64, columns])


@gluon.jit
def _tanh(y: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [y], y.dtype, True, 1)


@gluon.jit
def tanh_gelu(y: gl.tensor, factor: gl.tensor) -> gl.tensor:
    tanh = _tanh(y * (_GELU_LINEAR + _GELU_CUBIC * y * y))
    y *= 0.5 * factor
    return y * tanh + y


@gluon.jit
def silu(y: gl.tensor) -> gl.tensor:
    y *= 0.5
    return y * _tanh(y) + y


@gluon.jit
def normed_and_turned(
    y: gl.tensor, gains: gl.tensor, eps: gl.tensor, angles: gl.tensor
) -> gl.tensor:
    y = y * gl.rsqrt(gl.sum(y * y, 1) / HALF + eps)[:, None] * by_column(gains, y)
    even, odd = gl.split(y.reshape([ROWS, HALF // 2, 2]))
    cos, sin = gl.split(angles.to(gl.float32).reshape([ROWS, HALF // 2, 2]))
    turned = gl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(y.shape)
    return gl.convert_layout(turned, y.type.layout, assert_trivial=True)

"""Linear layers with the step that follows them.

Each is one launch of the Hopper matmul where that is faster, and otherwise a library's matmul and
a kernel of its own. Inputs and weights are matrices, both `Quantised` or neither.
"""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from . import hopper
from .architectures import thresholds_for
from .head_norm import Norm, Rotary, qk_norm_rope_, rows_a_token
from .int8_linear import scaled_int8_linear
from .linear_8bit import FP8, Quantised, largest_row_norm, quantise_rows, scaled_linear
from .low_rank import LowRank
from .quantise import quantise_fp8, reserve_fp8
from .tiles import TMA_ALIGNMENT, is_tma_aligned, packed, parameters_of, require_shape

Matrix = Tensor | Quantised

_HEAD_DIM = 128
_TILE = (128, 256)


class Layer(NamedTuple):
    weight: Matrix
    bias: Tensor | None
    dtype: torch.dtype
    """Of its output."""
    low_rank: LowRank | None = None
    """Added like the bias. It holds for one input."""

    def outputs(self, start: int | None, end: int | None) -> "Layer":
        """The layer that computes only those."""
        cut: Layer = tree_map_only(Tensor, lambda each: each[start:end], self)
        return cut


class QKNorms(NamedTuple):
    query: Norm | None
    key: Norm | None
    rotary: Rotary | None
    query_factor: float = 1.0
    widths: tuple[int, int] | None = None
    """Of the queries and of the keys, if those are not a third of the outputs each."""

    def widths_in(self, out: Tensor) -> tuple[int, int]:
        return self.widths or (out.shape[1] // 3, out.shape[1] // 3)


def linear(x: Matrix, layer: Layer, out: Tensor | None = None) -> Tensor:
    """Without an epilogue, only int8 gains: cuBLAS would write it in 32 bits, and unscaled."""
    if _values(x).dtype == torch.int8:
        out = _empty(x, layer) if out is None else out
        if _is_taken(x, layer, out):
            return _on_hopper(x, layer, out)
    return _by_library(x, layer, out)


def linear_gelu(x: Matrix, layer: Layer) -> Tensor:
    """The tanh form of GELU."""
    limits = thresholds_for(_values(x).device)
    is_long = limits and (isinstance(x, Quantised) or x.shape[1] >= limits.fewest_gelu_inputs)
    if is_long and _is_taken(x, layer):
        return _on_hopper(x, layer, _empty(x, layer), gelu=True)
    # A CPU's is the erf form.
    if isinstance(x, Tensor) and x.is_cuda and layer.bias is not None and not layer.low_rank:
        return torch._addmm_activation(layer.bias, x, _values(layer.weight).t(), use_gelu=True)
    return functional.gelu(_by_library(x, layer), approximate="tanh")


def linear_gelu_fp8(
    x: Quantised, layer: Layer, bounds: Sequence[Tensor], concat_input: Tensor | None = None
) -> Quantised:
    """`cat([concat_input, linear_gelu(x, layer)])` in fp8.

    `bounds` are the largest norm of a row of the weight, and the largest magnitude in the bias.
    """
    if not _is_taken(x, layer):
        return quantise_fp8(_by_library(x, layer), gelu=True, concat_input=concat_input)
    return _gelu_fp8_on_hopper(x, layer, bounds, concat_input)


def linear_swiglu(x: Matrix, layer: Layer, gate_half: int = 0) -> Tensor:
    """SiLU of one half of the outputs, times the other half."""
    if _is_taken(x, layer) and layer.bias is None and len(_values(layer.weight)) % _TILE[1] == 0:
        return _swiglu_on_hopper(x, layer, gate_half)
    halves = _by_library(x, layer).chunk(2, dim=1)
    return functional.silu(halves[gate_half]).mul_(halves[1 - gate_half])


def linear_qkv(x: Matrix, layer: Layer, norms: QKNorms, out: Tensor) -> None:
    """Queries, keys and values side by side in `out`, and after them any other outputs."""
    (queries, keys), (query, key, rotary, factor, _) = norms.widths_in(out), norms
    is_rms = query and not isinstance(query, nn.LayerNorm) and query.weight.shape == (_HEAD_DIM,)
    is_alike = is_rms and query and key and query.eps == key.eps
    is_fused = is_alike and isinstance(rotary, Tensor) and not (queries | keys) % _TILE[1]
    if is_fused and out.dtype == torch.bfloat16 and _is_taken(x, layer, out):
        _qkv_on_hopper(x, layer, norms, out)
        return
    linear(x, layer, out)
    if query and queries == keys:
        qk_norm_rope_(out[:, : 2 * keys], query, key, rotary=rotary, factor=factor)
    elif query or rotary is not None or factor != 1:
        qk_norm_rope_(out[:, :queries], query, rotary=rotary, factor=factor)
        qk_norm_rope_(out[:, queries : queries + keys], key, rotary=rotary)


@functools.cache
def matmul_obstacle(
    device: torch.device, operands: torch.dtype, dtype: torch.dtype, has_low_rank: bool, /
) -> str | None:
    """Each epilogue must agree with float64 on this card, with this Triton."""
    if dtype not in (torch.bfloat16, torch.float16) or operands == torch.float16:
        return f"takes no {dtype}"
    return hopper.obstacle(device, lambda: _check(device, operands, dtype, has_low_rank))


def _values(x: Matrix) -> Tensor:
    return x.values if isinstance(x, Quantised) else x


def _empty(x: Matrix, layer: Layer) -> Tensor:
    return _values(x).new_empty(len(_values(x)), len(_values(layer.weight)), dtype=layer.dtype)


def _is_taken(x: Matrix, layer: Layer, out: Tensor | None = None) -> bool:
    rows, weight = _values(x), _values(layer.weight)
    limits = thresholds_for(rows.device)
    if not limits or not len(rows) or any(size % TMA_ALIGNMENT for size in weight.shape):
        return False
    tiles = math.ceil(len(rows) / _TILE[0]) * math.ceil(len(weight) / _TILE[1])
    if rows.dtype != torch.int8 and tiles < limits.fewest_waves * hopper.programs_on(rows.device):
        return False
    is_aligned = (
        rows.dtype == weight.dtype
        and is_tma_aligned(weight)
        and (out is None or is_tma_aligned(out))
    )
    has_low_rank = layer.low_rank is not None
    return is_aligned and not matmul_obstacle(rows.device, rows.dtype, layer.dtype, has_low_rank)


def _by_library(x: Any, layer: Layer, out: Tensor | None = None) -> Tensor:
    weight, bias, dtype, low_rank = layer
    if isinstance(weight, Quantised):
        if x.values.dtype == torch.int8 and x.values.is_cuda:
            out = scaled_int8_linear(x, weight, bias, _empty(x, layer) if out is None else out)
        else:
            out = scaled_linear(x, weight, bias, dtype, out)
        return low_rank.add_to_(out) if low_rank else out
    if low_rank:  # first, so that the long product hides the reading of `out`
        thin = Layer(low_rank.right, bias, dtype)
        return _by_library(low_rank.left, thin, out).addmm_(x, weight.t())
    if bias is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(bias, x, weight.t(), out=out)


def _on_hopper(
    x: Matrix, layer: Layer, out: Tensor, out_scales: Tensor | None = None, **options: Any
) -> Tensor:
    from .hopper.matmul import Epilogue, matmul

    rows, weight = _values(x), _values(layer.weight)
    require_shape("the input", rows, len(out), weight.shape[1])
    require_shape("the output", out, len(rows), len(weight) // (2 if "gate_half" in options else 1))
    require_shape("the bias", layer.bias, len(weight))
    x_scales, scales = (m.scales if isinstance(m, Quantised) else None for m in (x, layer.weight))
    epilogue = Epilogue(packed(layer.bias), packed(x_scales), packed(scales), out_scales)
    matmul(rows, weight, out, epilogue, layer.low_rank, **options)
    return out


def _gelu_fp8_on_hopper(
    x: Quantised, layer: Layer, bounds: Sequence[Tensor], concat_input: Tensor | None
) -> Quantised:
    width = len(_values(layer.weight))
    row_shifts = layer.low_rank.row_peaks() if layer.low_rank else None
    out = reserve_fp8(x, bounds[0], bounds[1], width, concat_input, row_shifts)
    _on_hopper(x, layer, out.values[:, -width:], out.scales, gelu=True)
    return out


def _swiglu_on_hopper(x: Matrix, layer: Layer, gate_half: int = 0) -> Tensor:
    out = _values(x).new_empty(len(_values(x)), len(_values(layer.weight)) // 2, dtype=layer.dtype)
    return _on_hopper(x, layer, out, gate_half=gate_half)


def _qkv_on_hopper(x: Matrix, layer: Layer, norms: QKNorms, out: Tensor) -> Tensor:
    from .hopper.matmul import HeadNorms

    (query, _, eps), (key, *_) = map(parameters_of, norms[:2])
    rotary, (queries, keys) = norms.rotary, norms.widths_in(out)
    assert isinstance(rotary, Tensor)
    require_shape("the rotary embedding", rotary, len(out) // rows_a_token(out, rotary), _HEAD_DIM)
    fused = HeadNorms(query, key, eps, norms.query_factor, packed(rotary))
    return _on_hopper(x, layer, out, norms=fused, key_columns=(queries, queries + keys))


def _check(
    device: torch.device, operands: torch.dtype, dtype: torch.dtype, has_low_rank: bool
) -> tuple[float, float]:
    generator = torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randn, device=device, generator=generator, dtype=dtype)
    matrices: list[Any] = [draw(6000, 640), draw(768, 640) / 16]  # more tiles than programs
    if operands != dtype:
        matrices = [quantise_rows(each, operands) for each in matrices]
    low_rank = LowRank(draw(6000, 96), draw(768, 96) / 8) if has_low_rank else None
    x, layer = matrices[0], Layer(matrices[1], bias := draw(768), dtype, low_rank)
    exact = [m.values.double() * m.scales if operands != dtype else m.double() for m in matrices]
    product = exact[0] @ exact[1].T + bias
    if low_rank:
        product += low_rank.left.double() @ low_rank.right.double().T
    activated, errors = functional.gelu(product, approximate="tanh"), []

    if operands == FP8:
        bounds = largest_row_norm(matrices[1]), bias.abs().max()
        values, scales = _gelu_fp8_on_hopper(x, layer, bounds, None)
        errors.append(hopper.relative_error(values.float() * scales, activated) / 4)  # 3 bits
    else:
        got = _on_hopper(x, layer, _empty(x, layer), gelu=True)
        errors.append(hopper.relative_error(got, activated))
    gate, value = (product - bias).chunk(2, dim=1)
    got = _swiglu_on_hopper(x, layer._replace(bias=None))
    errors.append(hopper.relative_error(got, functional.silu(gate) * value))
    if operands == torch.int8:
        errors.append(hopper.relative_error(_on_hopper(x, layer, _empty(x, layer)), product))
    if dtype == torch.bfloat16:
        gains, rotary = draw(2, 1, _HEAD_DIM), draw(3000, _HEAD_DIM).half()
        query, key = (cast(Norm, SimpleNamespace(weight=each[0], eps=0.5)) for each in gains)
        got = _qkv_on_hopper(x, layer, QKNorms(query, key, rotary, 0.5), _empty(x, layer))
        heads = product[:, :512].view(3000, 2, 2, 2, _HEAD_DIM)  # token, sample, part, head
        heads.copy_(functional.rms_norm(heads, [_HEAD_DIM], eps=0.5) * gains)[:, :, 0] *= 0.5
        angles = torch.view_as_complex(rotary.double().view(3000, 1, 1, 1, -1, 2))
        torch.view_as_complex(heads.unflatten(-1, (-1, 2))).mul_(angles)
        errors.append(hopper.relative_error(got, product))
    return math.hypot(*errors), 0.01

"""A linear layer that holds its weight in 8 bits."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ... import Unsupported
from ...kernels.linear_8bit import (
    FP8,
    Quantised,
    quantise_rows,
    rotated,
    rotation_for,
    scaled_linear,
)

_LONGEST_FUSED_ROW = 8192
_LONGEST_KERNEL_ROW = 16384  # it holds the whole row in registers


class QuantisedLinear(nn.Linear):
    """Still an `nn.Linear`, so that a LoRA can wrap it."""

    weight_values: Tensor
    weight_scales: Tensor
    rotation: Tensor | None
    placeholder: Tensor
    """Empty. It has the dtype and the device that the weight would have."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        weight = linear.weight.detach()
        self.out_features, self.in_features = weight.shape
        self.bias, self.training = linear.bias, linear.training
        rotation = None
        if dtype == torch.int8:
            # Over its size, so that no sum is larger than its largest term and overflows float16.
            rotation = rotation_for(self.in_features)
            rotation = (rotation / len(rotation)).to(weight)
        self.register_buffer("rotation", rotation, persistent=False)
        self.register_buffer("placeholder", weight.new_empty(0), persistent=False)
        values, scales = self._quantised(weight, dtype)
        self.register_buffer("weight_values", values)
        self.register_buffer("weight_scales", scales)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if self.rotation is not None:
            rows = rotated(rows, self.rotation)
        weight = Quantised(self.weight_values, self.weight_scales)
        if self.weight_values.dtype == FP8 and _is_quicker_by_kernel(rows):
            x = Quantised(*_quantise_by_kernel(rows))
        else:
            x = quantise_rows(rows, self.weight_values.dtype)
        output = scaled_linear(x, weight, self.bias, self.placeholder.dtype)
        return output.reshape(*input.shape[:-1], self.out_features)

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return _FreedWeight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise Unsupported(_FREED)
        super().__setattr__(name, value)

    def _quantised(self, weight: Tensor, dtype: torch.dtype) -> Quantised:
        if self.rotation is not None:
            weight = rotated(weight.float(), self.rotation.float() * len(self.rotation))
        return quantise_rows(weight, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves the 8-bit weight, and never casts it."""
        values, scales = self.weight_values, self.weight_scales
        super()._apply(fn, recurse)
        device = self.placeholder.device
        self.weight_values, self.weight_scales = values.to(device), scales.to(device)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As `weight`, whose shape diffusers looks up there to load a LoRA."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state.pop(f"{prefix}weight_values")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint of the original model, which has no scales, is quantised as it is loaded."""
        if (values := state.pop(f"{prefix}weight", None)) is not None:
            if f"{prefix}weight_scales" not in state:
                quantised = self._quantised(values.to(self.placeholder), self.weight_values.dtype)
                values, state[f"{prefix}weight_scales"] = quantised
            state[f"{prefix}weight_values"] = values
        super()._load_from_state_dict(state, prefix, *rest)


def _is_quicker_by_kernel(rows: Tensor) -> bool:
    """Inductor fuses the cast of a short row into its norm, but reads a long row twice."""
    is_fused = torch.compiler.is_compiling() and rows.shape[1] <= _LONGEST_FUSED_ROW
    return rows.is_cuda and rows.shape[1] <= _LONGEST_KERNEL_ROW and not is_fused


@torch.library.custom_op("bench_backends::quantise_fp8", mutates_args=())
def _quantise_by_kernel(rows: Tensor) -> tuple[Tensor, Tensor]:
    from ...kernels.fp8 import quantise  # a CPU may have no Triton

    with torch.cuda.device(rows.device):
        values, scales = quantise(rows)
    return values, scales


@_quantise_by_kernel.register_fake
def _(rows: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = Quantised.empty(rows.shape[0], rows.shape[1], rows.device)
    return values, scales


_FREED = (
    "this layer's weight went to 8 bits, and only load_state_dict can change it. Fuse a LoRA "
    "before optimize. If the model itself reads the weight, name the layer in the option skip"
)


class FreedWeightError(Unsupported, AttributeError):
    """An `AttributeError` too, since libraries probe weights with `hasattr`."""


class _FreedWeight:
    """Models and peft ask a weight for its dtype and device. Any use of its values is refused."""

    requires_grad = False

    def __init__(self, layer: QuantisedLinear) -> None:
        self.dtype, self.device = layer.placeholder.dtype, layer.placeholder.device
        self.shape, self.ndim = (layer.out_features, layer.in_features), 2

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise FreedWeightError(_FREED)

    __getattr__ = __getitem__ = __setitem__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _refuse
    data = property(lambda self: self, _refuse)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise FreedWeightError(_FREED)

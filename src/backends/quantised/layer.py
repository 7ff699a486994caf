"""A linear layer that holds its weight in 8 bits."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ... import Unsupported
from ...kernels.linear_8bit import (
    FP8,
    LONGEST_ROW,
    Quantised,
    largest_row_norm,
    quantise_rows,
    rotated,
    rotation_for,
    scaled_linear,
)
from . import operators

_LONGEST_FUSED_ROW = 8192
_FEWEST_PRODUCTS = 10**11
"""With fewer, a compiler's kernels are done before Python could launch ours."""


class QuantisedLinear(nn.Linear):
    """Still an `nn.Linear`, so that a LoRA can wrap it."""

    weight_values: Tensor
    weight_scales: Tensor
    rotation: Tensor | None
    largest_row_norm: Tensor
    placeholder: Tensor
    """Empty. It has the dtype and the device that the weight would have."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, on_hopper: bool = False) -> None:
        nn.Module.__init__(self)
        self.on_hopper = on_hopper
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
        self.register_buffer("largest_row_norm", largest_row_norm(self._weight), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        output = self._of_rows(input.reshape(-1, self.in_features))
        return output.reshape(*input.shape[:-1], self.out_features)

    def takes_gelu(self) -> bool:
        is_short = max(self.in_features, self.out_features) <= LONGEST_ROW
        return self.on_hopper and is_short and self.bias is not None

    def after_gelu(self, first: Self, input: Tensor) -> Tensor:
        """This layer on `gelu(first(input))`, on a GPU, if `first.takes_gelu()`."""
        rows, weight = input.reshape(-1, first.in_features), [*first._weight]
        if first.rotation is None:
            x, norm = [*first._quantised_input(rows)], first.largest_row_norm
            hidden = Quantised(*operators.fp8_linear_gelu(x, weight, first.bias, norm))
            output = scaled_linear(hidden, self._weight, self.bias, self.placeholder.dtype)
        else:
            output = self._of_rows(
                operators.int8_linear(rows, first.rotation, weight, first.bias, True)
            )
        return output.reshape(*input.shape[:-1], self.out_features)

    def _of_rows(self, rows: Tensor) -> Tensor:
        if self.rotation is not None and self._is_quicker_on_hopper(rows):
            output: Tensor = operators.int8_linear(
                rows, self.rotation, [*self._weight], self.bias, False
            )
            return output
        x = self._quantised_input(rows)
        return scaled_linear(x, self._weight, self.bias, self.placeholder.dtype)

    def _is_quicker_on_hopper(self, rows: Tensor) -> bool:
        is_small = (
            torch.compiler.is_compiling() and rows.numel() * self.out_features < _FEWEST_PRODUCTS
        )
        return self.on_hopper and rows.is_cuda and self.in_features <= LONGEST_ROW and not is_small

    def _quantised_input(self, rows: Tensor) -> Quantised:
        if self.rotation is not None:
            rows = rotated(rows, self.rotation)
        if self.weight_values.dtype == FP8 and _is_quicker_by_kernel(rows):
            return Quantised(*operators.quantise_fp8(rows))
        return quantise_rows(rows, self.weight_values.dtype)

    @property
    def _weight(self) -> Quantised:
        return Quantised(self.weight_values, self.weight_scales)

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
        values, scales, norm = self.weight_values, self.weight_scales, self.largest_row_norm
        super()._apply(fn, recurse)
        device = self.placeholder.device
        self.weight_values, self.weight_scales = values.to(device), scales.to(device)
        self.largest_row_norm = norm.to(device)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As `weight`, whose shape diffusers looks up there to load a LoRA."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state.pop(f"{prefix}weight_values")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint of the original model, which has no scales, is quantised as it is loaded."""
        if (values := state.pop(f"{prefix}weight", None)) is not None:
            own, has_scales = self.weight_values.dtype, f"{prefix}weight_scales" in state
            if values.dtype != own if has_scales else values.element_size() == 1:
                given = f"{values.dtype} {'with' if has_scales else 'without'} scales"
                raise Unsupported(f"{prefix}weight is in {own}, and cannot be loaded from {given}")
            if not has_scales:
                quantised = self._quantised(values.to(self.placeholder), self.weight_values.dtype)
                values, state[f"{prefix}weight_scales"] = quantised
            state[f"{prefix}weight_values"] = values
        super()._load_from_state_dict(state, prefix, *rest)
        self.largest_row_norm.copy_(largest_row_norm(self._weight))


def _is_quicker_by_kernel(rows: Tensor) -> bool:
    """Inductor fuses the cast of a short row into its norm, but reads a long row twice."""
    is_fused = torch.compiler.is_compiling() and rows.shape[1] <= _LONGEST_FUSED_ROW
    return rows.is_cuda and rows.shape[1] <= LONGEST_ROW and not is_fused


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

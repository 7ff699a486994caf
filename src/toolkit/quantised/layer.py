"""A linear layer that holds its weight in 8 bits."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ...core.errors import Unsupported
from ...core.models.torch_private import is_being_traced
from ...kernels.linear_8bit import (
    FP8,
    LONGEST_ROW,
    Quantised,
    input_rotation,
    product_obstacle,
    quantise_rows,
    rotated,
    scaled_linear,
)
from ..models import in_mode_of, is_adapter, is_merged_adapter, without_adapter
from . import operators
from .checkpoints import compute_dtype, is_convertible, plain_weight, strip_
from .weight import STORED, UNREADABLE, QuantisedWeight, quantised, require_loadable

_LONGEST_FUSED_ROW = 8192
_FEWEST_PRODUCTS = 10**11
"""With fewer, a compiler's kernels are done before Python could launch ours."""


@torch.inference_mode(False)  # or torch would not count the writes to its buffers
def quantise_(
    linear: Any,
    dtype: torch.dtype,
    device: torch.device | None = None,
    *,
    is_rotated: bool = True,
    on_hopper: bool | None = False,
) -> "QuantisedLinear":
    """Turns a linear layer into one in fp8 or int8, and lets go of its weight.

    The layer stays where it is, and `device` does the arithmetic.
    """
    home = linear.weight.device
    weight, rotation = plain_weight(linear, device or home), None
    if dtype == torch.int8 and is_rotated:
        rotation = input_rotation(weight.device, weight.dtype, linear.in_features).clone()
    # Exported packages take them in this order.
    buffers = {"rotation": rotation, "placeholder": weight.new_empty(0)}
    buffers |= quantised(weight, dtype, rotation)
    strip_(linear)
    for name, buffer in buffers.items():
        linear.register_buffer(name, None if buffer is None else buffer.to(home), persistent=False)
    linear.__class__, linear.on_hopper = QuantisedLinear, on_hopper
    linear._renew_weight()
    layer: QuantisedLinear = linear
    return layer


def quantising_obstacle(linear: Any, dtype: torch.dtype, device: torch.device) -> str | None:
    weight = linear.weight
    is_plain = type(weight) is nn.Parameter and weight.element_size() in (2, 4)
    if not (is_plain or is_convertible(linear)):
        return f"its weight is a {type(weight).__name__} of {weight.dtype}"
    return product_obstacle(device, dtype, compute_dtype(linear))


def refuse_in_advance(model: nn.Module) -> None:
    """For methods that would already have done harm when they met a weight in 8 bits."""
    vars(model)["save_pretrained"] = _refuse_to_save
    if hasattr(model, "fuse_lora"):
        vars(model)["fuse_lora"] = partial(_fuse_lora, model)
    for layer in filter(is_merged_adapter, _adapters_on_8_bits(model)):
        vars(layer)["unmerge"] = _refuse_to_unfuse
    model.register_load_state_dict_pre_hook(_require_loadable)


class QuantisedLinear(nn.Linear):
    """Still an `nn.Linear`, so that a LoRA can wrap it. `quantise_` makes one."""

    stands_for = nn.Linear
    on_hopper: bool | None
    """Whether our matmul works for it. None until it is first moved to a GPU."""
    rotation: Tensor | None
    placeholder: Tensor
    """Empty. It has the dtype and the device that the weight would have."""
    weight_values: Tensor
    weight_scales: Tensor
    largest_row_norm: Tensor

    def forward(self, input: Tensor) -> Tensor:
        output = self._of_rows(input.reshape(-1, self.in_features))
        return output.reshape(*input.shape[:-1], self.out_features)

    def takes_gelu(self) -> bool:
        is_short = max(self.in_features, self.out_features) <= LONGEST_ROW
        return self.on_hopper is not False and is_short and self.bias is not None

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
        is_small = is_being_traced() and rows.numel() * self.out_features < _FEWEST_PRODUCTS
        is_short = self.in_features <= LONGEST_ROW
        return bool(self.on_hopper) and rows.is_cuda and is_short and not is_small

    def _quantised_input(self, rows: Tensor) -> Quantised:
        if self.rotation is not None:
            rows = rotated(rows, self.rotation)
        if self.weight_values.dtype == FP8 and _is_quicker_by_kernel(rows):
            return Quantised(*operators.quantise_fp8(rows))
        return quantise_rows(rows, self.weight_values.dtype)

    @property
    def _weight(self) -> Quantised:
        return Quantised(self.weight_values, self.weight_scales)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:
            raise Unsupported(UNREADABLE)

    def _renew_weight(self) -> None:
        weight = QuantisedWeight(self._buffers, torch.Size([self.out_features, self.in_features]))
        self._parameters["weight"] = nn.Parameter(weight, requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` moves the 8-bit weight, and never casts it."""
        weight, placeholder = self.weight, self.placeholder
        stored = {name: self.get_buffer(name) for name in STORED}
        self._parameters["weight"] = None
        self._buffers.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)
            stored = {name: _moved(each, fn) for name, each in stored.items()}
        finally:
            self._parameters["weight"] = weight  # type: ignore[assignment]
            self._buffers.update(stored)
        if self.placeholder is not placeholder:
            self._renew_weight()
        if self.on_hopper is None and self.placeholder.is_cuda:
            self._meet_gpu()
        return self

    def _meet_gpu(self) -> None:
        kind = self.placeholder.device, self.weight_values.dtype, self.placeholder.dtype
        if obstacle := product_obstacle(*kind):
            raise Unsupported(f"this model went to 8 bits on the host, and {obstacle}")
        from ...kernels.linear import matmul_obstacle  # a CPU may have no Triton

        self.on_hopper = not matmul_obstacle(*kind, False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch would turn a refusal into a `RuntimeError`, and `assign` replace the weight."""
        if getattr(state.get(key := f"{prefix}weight"), "shape", None) == self.weight.shape:
            with torch.no_grad():
                self.weight.copy_(state[key])
            state[key] = self.weight
        super()._load_from_state_dict(state, prefix, *rest)


def _moved(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """As bytes, which no cast changes. In place, or whoever watches it would keep its memory."""
    with in_mode_of(tensor):
        bits = tensor.reshape(-1).view(torch.uint8)
        if (moved := fn(bits)) is bits:
            return tensor
        moved = moved.to(torch.uint8).view(tensor.dtype).view(tensor.shape)
        if moved.is_meta or tensor.is_meta:
            return moved
        tensor.data = moved
    return tensor


def _is_quicker_by_kernel(rows: Tensor) -> bool:
    """Inductor fuses the cast of a short row into its norm, but reads a long row twice."""
    is_fused = is_being_traced() and rows.shape[1] <= _LONGEST_FUSED_ROW
    return rows.is_cuda and rows.shape[1] <= LONGEST_ROW and not is_fused


def _adapters_on_8_bits(model: nn.Module) -> list[nn.Module]:
    adapters = filter(is_adapter, model.modules())
    return [each for each in adapters if isinstance(without_adapter(each), QuantisedLinear)]


def _fuse_lora(model: Any, *args: Any, **kwargs: Any) -> Any:
    if _adapters_on_8_bits(model):
        raise Unsupported(UNREADABLE)
    return type(model).fuse_lora(model, *args, **kwargs)


def _require_loadable(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in model.named_parameters():
        if isinstance(source := state.get(prefix + name), Tensor):
            require_loadable(weight, source, name)


def _refuse_to_unfuse() -> NoReturn:
    """peft would mark the LoRA as unfused before it found the weight gone, and apply it twice."""
    raise Unsupported("a LoRA cannot be unfused from a weight that went to 8 bits; load it again")


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("a model that went to 8 bits could not be loaded; save it before optimize")

"""The parameter that stands for a weight in 8 bits."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException

from ...core.errors import Unsupported
from ...core.models.tensors import tensors_in
from ...kernels.linear_8bit import Quantised, largest_row_norm, quantise_rows, rotated

Buffers = dict[str, Any]

UNREADABLE = (
    "this layer's weight went to 8 bits. load_state_dict and copy_ can give it new values, but "
    "nothing can read it or edit a part of it. Fuse a LoRA, a DoRA or projections before optimize. "
    "If the model itself reads the weight, name the layer in the option skip"
)

_aten = torch.ops.aten
STORED = ("weight_values", "weight_scales", "largest_row_norm")


class QuantisedWeight(Tensor):
    """It has the original's shape, dtype and device, and `copy_` quantises new values into it.

    Any use of its values is refused. The matrix itself is in `buffers`, which are its layer's own:
    compilers then see only plain tensors.
    """

    buffers: Buffers
    placeholder: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, buffers: Buffers, shape: torch.Size) -> Self:
        like = buffers["placeholder"]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        weight.buffers, weight.placeholder = buffers, like
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantisedWeight({list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        weight, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(weight, cls):
            if operator in (_aten.detach.default, _aten.alias.default):
                with torch.inference_mode(weight.is_inference()):  # as for any view
                    return cls(weight.buffers, weight.shape)
            if operator in (_aten.clone.default, _aten._to_copy.default):
                return weight._copy(kwargs.get("device"), kwargs.get("dtype"))
            if operator is _aten.copy_.default:
                return weight._write(args[1])
        if any(
            isinstance(getattr(each, "placeholder", 0), FakeTensor) for each in tensors_in(args)
        ):
            # Dynamo would bury a refusal in an error of its own. On this it runs the call eagerly.
            raise UnsupportedOperatorException(operator)
        raise Unsupported(UNREADABLE)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """So that a traced model can still ask for its dtype."""
        return ["placeholder"], None

    @staticmethod
    def __tensor_unflatten__(inner: Buffers, _: None, shape: torch.Size, strides: object) -> Tensor:
        return QuantisedWeight(inner, shape)

    def _copy(self, device: torch.device | None, dtype: torch.dtype | None) -> Self:
        buffers = dict(self.buffers)
        for name, each in self.buffers.items():
            if each is not None:
                buffers[name] = each.to(device, None if name in STORED else dtype, copy=True)
        return type(self)(buffers, self.shape)

    def _write(self, source: Tensor) -> Self:
        require_loadable(self, source)
        if isinstance(source, QuantisedWeight):
            stored = source.buffers
        else:
            dtype, rotation = self.buffers["weight_values"].dtype, self.buffers["rotation"]
            stored = quantised(source.to(self.placeholder).expand(self.shape), dtype, rotation)
        for name in STORED:
            self.buffers[name].copy_(stored[name])
            # torch counts no write from within a dispatch.
            torch.autograd.graph.increment_version(self.buffers[name])
        return self

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(UNREADABLE)

    numpy = tolist = _refuse
    data = property(lambda self: self.detach(), _refuse)  # type: ignore[assignment]


def quantised(weight: Tensor, dtype: torch.dtype, rotation: Tensor | None) -> Buffers:
    """`rotation` is that of the inputs."""
    if rotation is not None:
        weight = rotated(weight.float(), rotation.float() * len(rotation))
    matrix: Quantised = quantise_rows(weight.contiguous(), dtype)
    return dict(zip(STORED, (*matrix, largest_row_norm(matrix)), strict=True))


def require_loadable(weight: Tensor, source: Tensor, name: str = "this weight") -> None:
    own, given = _format_of(weight), _format_of(source)
    if given and given != own:
        raise Unsupported(
            f"{name} is in {own or weight.dtype}, and cannot be loaded from {given}; load the "
            "original checkpoint, or a state dict from under the same backend"
        )


def _format_of(weight: Tensor) -> str | None:
    """None for 16 bits or more."""
    if not isinstance(weight, QuantisedWeight):
        return f"{weight.dtype} without scales" if weight.element_size() == 1 else None
    dtype = weight.buffers["weight_values"].dtype
    return str(dtype) if weight.buffers["rotation"] is None else f"rotated {dtype}"


torch.serialization.add_safe_globals([QuantisedWeight])

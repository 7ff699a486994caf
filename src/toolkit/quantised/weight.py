"""The parameter that stands for a weight in 8 bits."""

from typing import Any, Self

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException

from ...core.errors import Unsupported
from ...core.models.tensors import tensors_in
from ...kernels.linear_8bit import Quantised, largest_row_norm, quantise_rows, rotated

Buffers = dict[str, Any]

_aten = torch.ops.aten
_STORED = ("weight_values", "weight_scales", "largest_row_norm")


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

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise refusal("assigning it")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        weight, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(weight, cls):
            if operator in (_aten.detach.default, _aten.alias.default):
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
        raise refusal(operator.overloadpacket.__name__)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """So that a traced model can still ask for its dtype."""
        return ["placeholder"], None

    @staticmethod
    def __tensor_unflatten__(inner: Buffers, _: None, shape: torch.Size, strides: object) -> Tensor:
        return QuantisedWeight(inner, shape)

    def _copy(self, device: torch.device | None, dtype: torch.dtype | None) -> Self:
        buffers = {
            name: each
            if each is None
            else each.to(device, None if name in _STORED else dtype, copy=True)
            for name, each in self.buffers.items()
        }
        return type(self)(buffers, self.shape)

    def _write(self, source: Tensor) -> Self:
        if isinstance(source, QuantisedWeight):
            if _format_of(source.buffers) != _format_of(self.buffers):
                raise refusal(
                    f"loading {_format_of(source.buffers)} into {_format_of(self.buffers)}"
                )
            stored = source.buffers
        elif source.element_size() == 1:
            raise refusal(f"loading {source.dtype} without scales")
        else:
            dtype, rotation = self.buffers["weight_values"].dtype, self.buffers["rotation"]
            stored = quantised(source.to(self.placeholder).expand(self.shape), dtype, rotation)
        for name in _STORED:
            self.buffers[name].copy_(stored[name])
        return self


def quantised(weight: Tensor, dtype: torch.dtype, rotation: Tensor | None) -> Buffers:
    """`rotation` is that of the inputs."""
    if rotation is not None:
        weight = rotated(weight.float(), rotation.float() * len(rotation))
    matrix: Quantised = quantise_rows(weight.contiguous(), dtype)
    return dict(zip(_STORED, (*matrix, largest_row_norm(matrix)), strict=True))


def refusal(what: str) -> Unsupported:
    return Unsupported(
        f"this layer's weight went to 8 bits, and only load_state_dict or copy_ can change it, so "
        f"{what} is refused. Fuse a LoRA, a DoRA or projections before optimize. If the model "
        "itself reads the weight, name the layer in the option skip"
    )


def _format_of(buffers: Buffers) -> str:
    kind = "unrotated" if buffers["rotation"] is None else "rotated"
    return f"{kind} {buffers['weight_values'].dtype}"


torch.serialization.add_safe_globals([QuantisedWeight])

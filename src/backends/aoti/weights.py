"""A module's live weights, which packages take as inputs and so never copy."""

from typing import Any

import torch
from torch import nn

from ... import Unsupported
from ...toolkit.models import own_tensors, tensor_scales
from ...toolkit.quantised import QuantisedWeight


class LiveWeights:
    """Looks the tensors up on every call, so that loading other weights just works."""

    def __init__(self, module: nn.Module, with_scales: bool = True) -> None:
        """The scales of a LoRA that can be hot-swapped come last, and have no names."""
        self.names: list[str] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        for prefix, layer in module.named_modules():
            for table in own_tensors(layer):
                for key in (
                    k for k, v in table.items() if not isinstance(v, QuantisedWeight | None)
                ):
                    self.names.append(f"{prefix}.{key}".removeprefix("."))
                    self._slots.append((table, key))
        layers = module.modules() if with_scales else ()
        self.scales = [(vars(each)["scaling"], k) for each in layers for k in tensor_scales(each)]
        self._slots += self.scales
        self._addresses: list[int] = []
        self.layouts = [_layout(table[key]) for table, key in self._slots]

    def current(self) -> list[torch.Tensor]:
        tensors = [table[key] for table, key in self._slots]
        # A new dtype, device or memory format means new memory, and addresses are quick to compare.
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._addresses:
            names = [*self.names, *["a LoRA's scale"] * len(self.scales)]
            for name, tensor, layout in zip(names, tensors, self.layouts, strict=True):
                if _layout(tensor) != layout:
                    raise Unsupported(
                        f"the AOTInductor package was built for {name} as {layout}, "
                        f"and it is now {_layout(tensor)}; compile again"
                    )
            self._addresses = addresses
        return tensors


def _layout(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device} with strides {tensor.stride()}"

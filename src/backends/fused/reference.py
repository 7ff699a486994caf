"""Whether a model is as diffusers builds it. Fused code would run past anything added to it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ...toolkit.models import Snapshot, forward_hooks, is_replaced, is_within
from ...toolkit.quantised.checkpoints import is_convertible
from .class_patches import class_patch, patch_of


class ReferenceModel:
    """What a model's configuration gives, without weights. `blocks` are paths in the model."""

    def __init__(self, model: Any) -> None:
        with torch.device("meta"):
            self._snapshot = Snapshot(type(model).from_config(model.config))

    def find_modification(self, model: Snapshot, blocks: Collection[str]) -> str | None:
        """A block may have hooks of its own, since they run around its fused forward."""
        own = model.layers
        for change in model.differences_from(self._snapshot):
            is_harmless = (
                change.kind == "training"
                or (change.is_around_forward and change.path in blocks)
                or (change.path in own and _awaits_conversion(own[change.path]))
            )
            if is_within(change.path, blocks) and not is_harmless:
                return change.text
        layers = self._snapshot.layers.items()
        return class_patch([layer for path, layer in layers if is_within(path, blocks)])

    def is_stock_around(self, model: Snapshot, blocks: Collection[str]) -> bool:
        """Whether only diffusers' own code runs outside the blocks. Some may have been pruned."""
        outside = {path for path in model.layers if path and not is_within(path, blocks)}
        changes = model.differences_from(self._snapshot)
        if any(each.path in outside and each.kind != "training" for each in changes):
            return False
        layers = self._snapshot.layers
        is_the_librarys = (kind := type(layers[""])).__module__.startswith("diffusers.")
        is_patched = patch_of(kind, ()) or class_patch([layers[path] for path in outside])
        return is_the_librarys and not is_patched


def _awaits_conversion(layer: nn.Module) -> bool:
    """A quantised checkpoint's layer has a class or methods of its own until then."""
    is_hooked = any(forward_hooks(layer)) or is_replaced(layer, "forward")
    return is_convertible(layer) and not is_hooked

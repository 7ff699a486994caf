"""diffusers' feed-forward in 8 bits, with its GELU in the epilogue of the first matmul."""

from typing import Any

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from torch import Tensor, nn

from ...toolkit.quantised import QuantisedLinear

_STOCK_METHODS = (FeedForward.forward, GELU.forward, GELU.gelu)


class QuantisedFeedForward(FeedForward):  # type: ignore[misc]
    stands_for = FeedForward

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden_states.is_cuda and _is_fusable(self):
            return self.net[2].after_gelu(self.net[0].proj, hidden_states)
        return super().forward(hidden_states, *args, **kwargs)


def fuse_feed_forwards(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is FeedForward and _is_fusable(module):
            module.__class__ = QuantisedFeedForward


def _is_fusable(feed_forward: Any) -> bool:
    """Asked at each call, since a LoRA or a hook may come later and must not be skipped."""
    layers = [*feed_forward.net]
    if [type(layer) for layer in layers] != [GELU, nn.Dropout, QuantisedLinear]:
        return False
    gelu, dropout, _ = layers
    if type(gelu.proj) is not QuantisedLinear or not gelu.proj.takes_gelu():
        return False
    for layer in (*layers, gelu.proj):
        is_replaced = "forward" in layer.__dict__ or "gelu" in layer.__dict__
        if is_replaced or layer._forward_hooks or layer._forward_pre_hooks:
            return False
    is_stock = (FeedForward.forward, GELU.forward, GELU.gelu) == _STOCK_METHODS
    return is_stock and gelu.approximate == "tanh" and not (dropout.training and dropout.p)

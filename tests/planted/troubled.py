"""Models with planted causes of slowness. Tests find each line by its comment."""

import torch
from torch import nn


@torch.compiler.disable
def kept_out(x):
    return x + 1


def helper(x):
    print(end="")  # the graph break
    return x * 2


class Troubled(nn.Module):
    def __init__(self, trouble):
        super().__init__()
        flavours = {"recompile": (0, 1), "kinds and recompile": (0, 0, 1)}.get(trouble, (0, 0))
        self.layers = nn.ModuleList(map(Layer, flavours))
        self.layers[1].gated = trouble.startswith("kinds")
        self.trouble = trouble

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        if self.trouble == "break":
            x = helper(x)
        if self.trouble == "kept":
            x = kept_out(x)
        if self.trouble == "sync":
            x = x * x.sum().item()  # the sync
        return x.sin()


class Layer(nn.Module):
    def __init__(self, flavour):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.flavour = str(flavour)
        self.gated = False  # Dynamo checks shorter names first, so this one hides `flavour`

    def forward(self, x):
        x = self.linear(x)  # the first use of the CPU
        if self.gated:
            x = x * x.sigmoid()
        if self.flavour == "0":  # the recompile
            return x.relu()
        return x.tanh()


def build(trouble="", height=4, width=4):
    return Troubled(trouble), torch.randn(height, width, 8)

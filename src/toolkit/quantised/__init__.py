"""The linear layer in 8 bits, which the stages and the fused backends share."""

from .layer import QuantisedLinear, quantise_, quantising_obstacle, refuse_in_advance
from .weight import QuantisedWeight

__all__ = [
    "QuantisedLinear",
    "QuantisedWeight",
    "quantise_",
    "quantising_obstacle",
    "refuse_in_advance",
]

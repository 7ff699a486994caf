"""The named models, one file for each family. They are data, and import no torch."""

from . import flux, flux2, hunyuan, qwen_image, sdxl, wan, z_image
from .definition import NamedModel

MODELS = [
    model
    for family in (flux, hunyuan, flux2, qwen_image, z_image, sdxl, wan)
    for model in vars(family).values()
    if isinstance(model, NamedModel)
]

"""The named models, one file for each family. They are data, and import no torch."""

from . import (
    flux,
    flux2,
    flux3,
    hunyuan,
    hunyuan_video,
    krea2,
    ltx2,
    minimax_h3,
    qwen_image,
    sd3,
    sdxl,
    wan,
    z_image,
)
from .definition import NamedModel

_IMAGES = (flux, hunyuan, flux2, flux3, qwen_image, z_image, krea2, sdxl, sd3)
_VIDEOS = (wan, hunyuan_video, ltx2, minimax_h3)

MODELS = [
    model
    for family in (*_IMAGES, *_VIDEOS)
    for model in vars(family).values()
    if isinstance(model, NamedModel)
]

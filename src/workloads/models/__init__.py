"""The named models, one file for each family. They are data, and import no torch."""

from collections.abc import Iterator

from ... import WorkloadSpec
from . import flux, flux2, hunyuan, qwen_image, sdxl, wan, z_image
from .definition import NamedModel

_FAMILIES = (flux, hunyuan, flux2, qwen_image, z_image, sdxl, wan)


def model_specs() -> Iterator[WorkloadSpec]:
    for family in _FAMILIES:
        for variable, model in vars(family).items():
            if isinstance(model, NamedModel):
                yield model.spec(f"{family.__name__}:{variable}")

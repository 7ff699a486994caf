"""A named model's modular pipeline, before it has its components."""

from dataclasses import replace
from typing import Any

from diffusers.modular_pipelines import ModularPipelineBlocks

from .from_config import import_class
from .models.definition import NamedModel
from .options import NamedOptions


class _GivenEmbeddings(ModularPipelineBlocks):  # type: ignore[misc]
    """In place of the text encoder's block, whose outputs then become the pipeline's inputs."""

    def __init__(self, replaced: Any) -> None:
        super().__init__()
        self._inputs = [replace(each, required=False) for each in replaced.inputs]

    @property
    def inputs(self) -> list[Any]:
        return self._inputs

    def __call__(self, components: Any, state: Any) -> tuple[Any, Any]:
        return components, state


def without_components(model: NamedModel, options: NamedOptions, source: str | None = None) -> Any:
    blocks = import_class("diffusers", model.pipeline)()
    for name in model.left_out_blocks:
        del blocks.sub_blocks[name]
    if not options.loads_text_encoders:
        blocks.sub_blocks["text_encoder"] = _GivenEmbeddings(blocks.sub_blocks["text_encoder"])
    return blocks.init_pipeline(source)

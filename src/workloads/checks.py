"""Checks made before a run. They import torch and diffusers only for options that need it."""

from collections.abc import Collection
from typing import Any

from .. import ConfigError
from ..toolkit.options import missing_requirements
from ..toolkit.pipelines.call import call_arguments, require_taken
from ..toolkit.pipelines.model_files import find_lora, find_variant, read_model_index
from ..toolkit.pipelines.options import PipelineOptions
from ..toolkit.pipelines.parts import possible_targets, text_components
from .models.definition import NamedModel
from .options import NamedOptions


def check_named(model: NamedModel, options: NamedOptions) -> list[str]:
    if options.depth and options.depth > model.max_depth:
        raise ConfigError(f"depth must be from 1 to {model.max_depth}, got {options.depth}")
    encoders = [name for name in model.components if name.startswith("text_encoder")]
    encoders = encoders if options.loads_text_encoders else []
    if source := options.pretrained_source:
        index = read_model_index(source)
        _require_components(model, source, index, [*model.denoisers, "vae", *encoders])
        find_variant(source, None, [*model.denoisers, "vae", *encoders])
    if options.call or options.embeddings or options.lora:
        check_call(options, _pipeline_or_class(model, options))
    usual = {*model.denoisers, "vae", *text_components(model.components)}
    others = possible_targets(model.components.keys() - usual)
    return [*model.denoisers, "vae.decode", *others, *encoders]


def _pipeline_or_class(model: NamedModel, options: NamedOptions) -> Any:
    """Only an instance of a modular pipeline knows its arguments."""
    if model.is_modular:
        from .modular import without_components

        return without_components(model, options)
    from .from_config import import_class

    return import_class("diffusers", model.pipeline)


def check_call(options: PipelineOptions, pipeline: Any) -> None:
    from ..toolkit.pipelines.embeddings import for_batch, load_embeddings
    from ..toolkit.pipelines.pictures import opened_pictures

    call_arguments(options, pipeline)
    opened_pictures(options.call)
    embeddings = load_embeddings(options.embeddings) if options.embeddings else {}
    require_taken("embeddings", embeddings, pipeline)
    for name, tensor in embeddings.items():
        for_batch(tensor, name, options.batch)
    check_lora(options)


def check_lora(options: PipelineOptions) -> None:
    if options.lora:
        if missing := missing_requirements(("peft",)):
            raise ConfigError(f"lora {missing}; pip install 'bench-backends[lora]'")
        find_lora(options.lora)


def _require_components(
    model: NamedModel, source: str, index: dict[str, Any], names: Collection[str]
) -> None:
    for name in names:
        if not all(index.get(name) or [None]):
            raise ConfigError(
                f"weights: {source} has no {name}, which {model.name} needs. "
                "To run it as it is, give it as the workload"
            )

"""Build any diffusers pipeline from configurations alone, with seeded random weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from .. import ConfigError
from ..toolkit.pipelines.seeded import UndrawnWeights, made_on, seed_weights
from ..toolkit.pipelines.weights import cast_as_loaded
from ..toolkit.pipelines.workload import DiffusersWorkload
from .models.definition import Component
from .tokenizer import byte_tokenizer

_NO_VOCABULARY = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}


def random_pipeline(
    pipeline_class: Any, arguments: Mapping[str, Any], workload: DiffusersWorkload
) -> Any:
    """Each `Component` among the constructor's arguments is built, and the rest are passed on."""
    pipeline = pipeline_class(**random_components(arguments, workload))
    return pipeline.to(workload.home, silence_dtype_warnings=True)


def random_components(arguments: Mapping[str, Any], workload: DiffusersWorkload) -> dict[str, Any]:
    built, seed, dtype = dict(arguments), workload.options.seed, workload.dtype
    for name, component in arguments.items():
        if isinstance(component, Component):
            torch.manual_seed(seed)  # for buffers that are drawn at random
            with UndrawnWeights() if workload.options.offload else nullcontext():
                built[name] = _build(component, workload.home, dtype)
            if isinstance(built[name], nn.Module):
                # In this order, as from a checkpoint in `dtype`: what is cast up keeps its values.
                seed_weights(built[name], seed, name, workload.device)
                cast_as_loaded(built[name], dtype)
    return built


def import_class(library: str, name: str) -> Any:
    """Only from the two libraries: a model's index must not be able to import anything else."""
    is_library = library in ("diffusers", "transformers")
    module = import_module(library) if is_library else getattr(diffusers.pipelines, library, None)
    if (found := getattr(module, name, None)) is None:
        installed = f"{library} {module.__version__}" if is_library and module else "diffusers"
        raise ConfigError(f"this model needs {library}.{name}, which {installed} does not have")
    return found


def _build(component: Component, device: torch.device, dtype: torch.dtype) -> Any:
    kind, config = import_class(component.library, component.class_name), deepcopy(component.config)
    if not issubclass(kind, nn.Module):
        return _load(kind, config) if isinstance(config, Path) else kind(**config)
    if issubclass(kind, diffusers.ModelMixin):
        build = kind.from_config
        config = kind.load_config(config) if isinstance(config, Path) else config
    else:
        build, settings = kind, kind.config_class
        config = (
            settings.from_pretrained(config) if isinstance(config, Path) else settings(**config)
        )
    with made_on(device, dtype):
        return build(config)


def _load(kind: Any, folder: Path) -> Any:
    """A component without weights, such as a scheduler or a tokenizer."""
    has_vocabulary = {file.name for file in folder.glob("*")} - _NO_VOCABULARY
    if "Tokenizer" in kind.__name__ and not has_vocabulary:
        return byte_tokenizer(folder)
    return kind.from_pretrained(folder)

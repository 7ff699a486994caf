"""The `config.json` of a workload's denoiser, as far as it is known without torch or a download."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .models import MODELS
from .models.definition import NamedModel


def of_named(model: NamedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    denoiser = model.components[model.denoisers[0]]
    assert isinstance(denoiser.config, Mapping)
    config, weights = denoiser.config, options.get("weights", "random")
    source = options.get("repository") if weights == "pretrained" else weights
    if source != "random":
        is_own = source == model.defaults.get("repository")
        config = _stored(str(source), None) or (config if is_own else {})
    cut = model.depth_config(depth) if isinstance(depth := options.get("depth"), int) else {}
    return {**config, **cut, "_class_name": denoiser.class_name}


def of_source(options: Mapping[str, Any]) -> dict[str, Any]:
    source = options["source"]
    if config := _stored(source, options.get("revision")):
        return config
    named = (model for model in MODELS if model.defaults.get("repository") == source)
    return next((of_named(model, {}) for model in named), {})


def _stored(source: str, revision: str | None) -> dict[str, Any]:
    """From a folder, or from the Hub's cache."""
    for file in ("transformer/config.json", "unet/config.json"):
        with suppress(ImportError, OSError, TypeError, ValueError):
            path = Path(source, file)
            if not Path(source).is_dir():
                from huggingface_hub import try_to_load_from_cache

                path = Path(str(try_to_load_from_cache(source, file, revision=revision)))
            return dict(json.loads(path.read_bytes()))
    return {}

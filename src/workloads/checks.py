"""Checks made before a run. They import torch and diffusers only for options that need it."""

import json
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from .. import ConfigError
from ..core.planning.availability import missing_requirements
from .call import call_arguments, require_taken
from .options import FamilyOptions, PipelineOptions

_INDEX = "model_index.json"
_MODEL_CONFIG = "config.json"


def check_family(options: FamilyOptions) -> list[str]:
    if options.pretrained_source:
        read_model_index(options.pretrained_source)
    if options.call or options.embeddings or options.lora:
        check_call(options, getattr(import_module("diffusers"), options.pipeline_class))
    encoders = ["text_encoder", "text_encoder_2"] if options.loads_text_encoders else []
    return ["transformer", "vae.decode", *encoders]


def check_call(options: PipelineOptions, pipeline_class: type) -> None:
    from .embeddings import for_batch, load_embeddings
    from .pictures import opened_pictures

    call_arguments(options, pipeline_class)
    opened_pictures(options.call)
    embeddings = load_embeddings(options.embeddings) if options.embeddings else {}
    require_taken("embeddings", embeddings, pipeline_class)
    for name, tensor in embeddings.items():
        for_batch(tensor, name, options.batch)
    if lora := options.lora:
        if missing := missing_requirements(("peft",)):
            raise ConfigError(f"lora {missing}; pip install 'bench-backends[lora]'")
        if not Path(lora).exists() and (lora.startswith(("/", ".")) or lora.count("/") != 1):
            raise ConfigError(f"lora: there is nothing at {lora}, and it is no Hub name")


@cache
def read_model_index(
    source: str, revision: str | None = None, *, may_be_a_model: bool = False
) -> dict[str, Any]:
    """The components of a pipeline in a folder or on the Hub. A transformers model has none."""
    try:
        index = _read(source, _INDEX, revision)
    except ConfigError as error:
        with suppress(ConfigError):
            if may_be_a_model and "model_type" in _read(source, _MODEL_CONFIG, revision):
                return {}
        raise error from None
    if "_class_name" not in index:
        raise ConfigError(f"{source} is not a diffusers pipeline: {_INDEX} names no class")
    return index


def _read(source: str, file: str, revision: str | None) -> dict[str, Any]:
    if Path(source).is_dir():
        path = Path(source) / file
    elif source.startswith(("/", ".")):
        raise ConfigError(f"there is no folder {source}")
    else:
        path = _download(source, file, revision)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{source} is not a diffusers pipeline: {error}") from None


def _download(repository: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        raise ConfigError(f"cannot get {repository} from the Hub: {hub_problem(error)}") from None


def hub_problem(error: BaseException) -> str:
    """A refusal can surface as "check your connection", with its status only on the cause."""
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return (
                f"HTTP {status}. It is gated, private or misspelt; "
                "accept its licence on the Hub and run `hf auth login`"
            )
        if status == 404:
            return f"HTTP 404. There is no such model or revision, or it has no {_INDEX}"
        cause = cause.__cause__ or cause.__context__
    return " ".join(str(error).split())

"""Checks made before a run. They import neither torch nor diffusers, so they are quick."""

import json
from pathlib import Path
from typing import Any

from .. import ConfigError
from .options import FamilyOptions

_INDEX = "model_index.json"


def check_family(options: FamilyOptions) -> list[str]:
    if options.pretrained_source:
        read_model_index(options.pretrained_source)
    encoders = ["text_encoder", "text_encoder_2"] if options.text_encoders else []
    return ["transformer", "vae.decode", *encoders]


def read_model_index(source: str, revision: str | None = None) -> dict[str, Any]:
    """The list of components of a pipeline in a folder or on the Hub."""
    if Path(source).is_dir():
        path = Path(source) / _INDEX
    elif source.startswith(("/", ".")):
        raise ConfigError(f"there is no folder {source}")
    else:
        path = _download_index(source, revision)
    try:
        index = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"{source} is not a diffusers pipeline: {error}") from None
    if not isinstance(index, dict) or "_class_name" not in index:
        raise ConfigError(f"{source} is not a diffusers pipeline: {_INDEX} names no class")
    return index


def _download_index(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, _INDEX, revision=revision))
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

"""Build any diffusers pipeline from its configuration files, with seeded random weights."""

from collections.abc import Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from .. import ConfigError
from .options import HubOptions
from .seeded import made_on, seed_weights
from .tokenizer import byte_tokenizer

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_NO_VOCABULARY = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}


def random_pipeline(
    options: HubOptions,
    index: Mapping[str, Any],
    left_out: Collection[str],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    folder = _configuration_files(options)
    arguments = {}
    for name, entry in index.items():
        if name.startswith("_"):
            continue
        if not isinstance(entry, list):
            arguments[name] = entry
        # With random weights, a safety checker would black out images at random.
        elif not all(entry) or name in left_out or name == "safety_checker":
            arguments[name] = None
        else:
            torch.manual_seed(options.seed)  # for buffers that are drawn at random
            arguments[name] = _component(_class_of(name, *entry), folder / name, device, dtype)
            if isinstance(arguments[name], nn.Module):
                seed_weights(arguments[name], options.seed, name)
    return getattr(diffusers, index["_class_name"])(**arguments).to(device)


def _configuration_files(options: HubOptions) -> Path:
    if Path(options.source).is_dir():
        return Path(options.source)
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(options.source, revision=options.revision, allow_patterns=_SMALL_FILES)
    )


def _class_of(component: str, library: str, name: str) -> Any:
    """Only from the two libraries: the index must not be able to import anything else."""
    is_library = library in ("diffusers", "transformers")
    module = import_module(library) if is_library else getattr(diffusers.pipelines, library, None)
    if (found := getattr(module, name, None)) is None:
        raise ConfigError(f"{component} needs {library}.{name}, which is not installed")
    return found


def _component(kind: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    if "Tokenizer" in kind.__name__:
        has_vocabulary = {file.name for file in folder.glob("*")} - _NO_VOCABULARY
        return kind.from_pretrained(folder) if has_vocabulary else byte_tokenizer(folder)
    if not issubclass(kind, nn.Module):
        return kind.from_pretrained(folder)
    if issubclass(kind, diffusers.ModelMixin):
        config, build = kind.load_config(folder), kind.from_config
    else:
        config, build = kind.config_class.from_pretrained(folder), kind
    with made_on(device, dtype):
        return build(config)

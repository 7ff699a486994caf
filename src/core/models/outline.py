"""A model's class and sizes: what its fine-tunes share with it, whatever adapters they carry."""

import re
from collections.abc import Mapping
from typing import Any

# Depths and widths. Fine-tunes change other entries, such as the picture's size or its channels.
_SIZE = re.compile(
    r"layers|heads|(^|_)dim$|^(depth|width|d_model|hidden_size|(block_out|hidden|model)_channels)$"
)

Sizes = dict[str, int | list[int]]


def outline_of(module: Any) -> dict[str, Any]:
    return {"model": type(module).__name__, "sizes": _sizes_of(module)}


def sizes_in(config: Mapping[str, Any]) -> Sizes:
    sizes: Sizes = {}
    for name, value in config.items():
        is_list = isinstance(value, list | tuple)
        if _SIZE.search(name) and all(type(n) is int for n in (value if is_list else [value])):
            sizes[name] = list(value) if is_list else value
    return sizes


def find_mismatch(module: Any, model: str, sizes: Sizes) -> str | None:
    """How the module differs from that outline. A subclass or a wrapper, as of PEFT, does not."""
    for inner in module.modules():
        if model in (kind.__name__ for kind in type(inner).__mro__):
            break
    else:
        return f"is a {type(module).__name__}"
    # Releases of diffusers add entries, so only those that both have count.
    for name, size in _sizes_of(inner).items():
        if sizes.get(name, size) != size:
            return f"has {name} = {size}, not {sizes[name]}"
    return None


def _sizes_of(module: Any) -> Sizes:
    config = getattr(module, "config", None)
    entries = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    if sizes := sizes_in(entries):
        return sizes
    weights = (weight for name, weight in module.named_parameters() if "lora_" not in name)
    return {"parameters": sum(weight.numel() for weight in weights)}

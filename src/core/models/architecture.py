"""What compiled code depends on: the machine, and all of a model but its weights' values.

Exports store digests of this text, so it must stay as it is. `snapshot.py` compares live models.
"""

import hashlib
import inspect
from functools import partial
from itertools import chain
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from ..machine import cpu_features, cpu_name
from .precision import matmul_precision
from .tensors import describe, tensors_in
from .torch_private import forward_hooks

# Entries of a diffusers configuration that vary with how it was loaded, and compute nothing.
_BOOKKEEPING = ("_use_default_values", "_name_or_path", "_diffusers_version", "_class_name")
CPU_FEATURES = "CPU features"
_LONGEST_SHOWN = 60
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "forward", "name_or_path"} - {"training"}


def architecture_of(module: nn.Module) -> dict[str, str]:
    """Facts that are equal for two models that the same compiled code can serve."""
    tensors = list(chain(module.named_parameters(), module.named_buffers()))
    weights = [weight for _, weight in module.named_parameters()]
    dtypes = sorted({str(weight.dtype).removeprefix("torch.") for weight in weights})
    by_name: dict[str, list[str]] = {}
    for path, value in attributes_of(module):
        by_name.setdefault(path.rpartition(".")[2], []).append(value)
    return {
        "class": type(module).__name__,
        "parameter count": f"{sum(weight.numel() for weight in weights):,}",
        "dtype": " and ".join(dtypes),
        "mode": "training" if module.training else "eval",
        "weight names and shapes": digest([(name, describe(tensor)) for name, tensor in tensors]),
        **{f"attribute {name}": _brief(values) for name, values in by_name.items()},
        "set of attributes": _brief(sorted(by_name)),
    }


def built_with(device: torch.device) -> dict[str, str]:
    """What native code, once compiled here, is tied to."""
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        processor = f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "torch": str(torch.__version__),
        "device": processor,
        "float32 matmul precision": matmul_precision(),
        # Also for a GPU, whose kernels AOTInductor launches from C++ built with -march=native.
        CPU_FEATURES: " ".join(cpu_features()),
    }


def shapes_of(args: Any, kwargs: dict[str, Any]) -> list[str]:
    return [describe(tensor) for tensor in tensors_in((args, sorted(kwargs.items())))]


def attributes_of(module: nn.Module) -> list[tuple[str, str]]:
    """All beside the weights that export could bake in: classes, plain attributes and hooks."""
    facts = []
    for prefix, layer in module.named_modules():
        attributes = {k: v for k, v in vars(layer).items() if k not in _MODULE_ATTRIBUTES}
        attributes["class"] = type(layer)
        # diffusers adds an empty registry of hooks at the first generation.
        if not getattr(attributes.get("_diffusers_hook"), "hooks", None):
            attributes.pop("_diffusers_hook", None)
        if prefix:  # the module's own run around the compiled code, not within it
            attributes["hooks"] = [list(table.values()) for table in forward_hooks(layer)]
            attributes["forward"] = vars(layer).get("forward")
        facts += [
            (f"{prefix}.{name}", _stable_repr(attributes[name])) for name in sorted(attributes)
        ]
    return facts


def _brief(values: list[str]) -> str:
    """Readable where that is short, and in any case exact."""
    distinct = " or ".join(dict.fromkeys(values))
    return (
        f"{distinct if len(distinct) <= _LONGEST_SHOWN else 'a long value'} ({digest(values)[:8]})"
    )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _closes_over_plain_values(function: FunctionType) -> bool:
    """Any other closure keeps its address, and so never passes for another."""
    cells = function.__closure__ or ()
    return all(isinstance(cell.cell_contents, int | float | str | None) for cell in cells)


def _stable_repr(value: Any, depth: int = 3) -> str:
    """Like `repr`, but with the whole of a tensor and, where that is safe, without addresses."""
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, FunctionType) and _closes_over_plain_values(value):
        code, held = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        body = (code.co_code, code.co_names, constants, value.__defaults__, held)
        return f"{value.__module__}.{value.__qualname__} {digest(_stable_repr(body, 3))}"
    if isinstance(value, BuiltinFunctionType) and value.__module__:
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, partial):
        return _stable_repr((value.func, value.args, value.keywords), depth)
    if depth and isinstance(value, dict):
        return _stable_repr(
            [item for item in sorted(value.items(), key=repr) if item[0] not in _BOOKKEEPING], depth
        )
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value)))
    if depth and isinstance(value, list | tuple):
        return str([_stable_repr(item, depth - 1) for item in value])
    if depth and repr(value) == object.__repr__(value) and hasattr(value, "__dict__"):
        return _stable_repr(type(value)) + _stable_repr(vars(value), depth)
    return repr(value)


def forward_parameters(model: nn.Module) -> list[str]:
    """The class's, since a cache's `forward` seldom names its arguments."""
    return list(inspect.signature(type(model).forward).parameters)[1:]

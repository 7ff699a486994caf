"""Move, cast and fingerprint a model's weights, however they are held."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import nn

from ...core.errors import ConfigError
from ...core.models.offloading import (
    accelerate_hooks,
    hooks_named,
    is_group_offloaded,
    offloading_device,
)
from ...core.models.outline import outline_of
from ..models import plain_tensors, weights_in

_SAMPLED_PER_TENSOR = 256


def freeze(module: nn.Module) -> nn.Module:
    # Not `requires_grad_`: it goes through `parameters()`, which some models override.
    for _, parameter in module.named_parameters():
        parameter.requires_grad_(False)
    return module.eval()


def cast_as_loaded(model: nn.Module, dtype: torch.dtype) -> None:
    """Give a model that was built in `dtype` the dtypes that `from_pretrained` would."""
    tensors = dict[str, torch.Tensor](model.named_parameters())
    if _is_of_diffusers(model):  # it casts all that a checkpoint holds
        saved = model.state_dict().keys()
        tensors |= {name: buffer for name, buffer in model.named_buffers() if name in saved}
    _cast_in_place(model, {k: t for k, t in tensors.items() if t.is_floating_point()}, dtype)


def place(model: nn.Module, name: str, device: torch.device, dtype: torch.dtype | None) -> None:
    """As `model.to`, but offloading, quantisation and mixed dtypes stay as the user set them."""
    for _, tensor in _named_tensors(model):
        if tensor.is_inference():  # it could be neither cast nor changed outside that mode
            copy = tensor.detach().clone()
            is_parameter = isinstance(tensor, nn.Parameter)
            torch.utils.swap_tensors(tensor, nn.Parameter(copy, False) if is_parameter else copy)
    if dtype is not None:
        _cast(model, name, dtype)
    runs_on = offloading_device(model)
    if runs_on is None:
        model.to(device)
    elif runs_on.type != device.type:
        raise ConfigError(
            f"{name} is offloaded so that it runs on {runs_on}, but this run is on {device}; "
            "give your function a `device` parameter, and offload for that device"
        )


def describe_modules(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {
        "fingerprint": fingerprint(modules),
        "parameters": {
            name: sum(weight.numel() for _, weight in module.named_parameters())
            for name, module in modules.items()
        },
        "outlines": {name: outline_of(module) for name, module in modules.items()},
    }


def fingerprint(components: Mapping[str, nn.Module]) -> str:
    """A digest of every weight's shape and of values spread over it."""
    digest = hashlib.sha256()
    for component, module in sorted(components.items()):
        weights = sorted(module.named_parameters(), key=lambda named: named[0])
        digest.update(repr((component, [tuple(weight.shape) for _, weight in weights])).encode())
        # Weights that were offloaded to disk leave uninitialised memory behind.
        if any(hook.group.offload_to_disk_path for hook in hooks_named(module, "group_offloading")):
            continue
        for name, weight in weights:
            held = _offloaded(module, name) if weight.is_meta else weight
            for tensor in plain_tensors(held).values():
                sample = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLED_PER_TENSOR]
                digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _cast(model: nn.Module, name: str, dtype: torch.dtype) -> None:
    for hook in hooks_named(model, "layerwise_casting"):
        hook.compute_dtype = dtype
    stored = {hook.storage_dtype for hook in hooks_named(model, "layerwise_casting")}
    wrong = {
        key: tensor
        for key, tensor in _named_tensors(model)
        if tensor.is_floating_point()
        and not (tensor.dtype in stored or tensor.dtype.itemsize == 1)
        and tensor.dtype != _dtype_for(model, key, dtype)
    }
    weights = [tensor for tensor in wrong.values() if isinstance(tensor, nn.Parameter)]
    is_loaded_so = any(weight.dtype == dtype for _, weight in model.named_parameters())
    if _is_quantised(model) or _has_copies_elsewhere(model):
        if weights and not is_loaded_so:
            held = str(weights[0].dtype).removeprefix("torch.")
            raise ConfigError(
                f"{name} is quantised or offloaded in {held}, and cannot be cast to this run's "
                f"dtype; pass --dtype {held}, or give your function a `dtype` parameter"
            )
    elif weights or not is_loaded_so:  # `from_pretrained` leaves some buffers in float32
        _cast_in_place(model, wrong, dtype)


def _cast_in_place(
    model: nn.Module, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> None:
    """Unlike `Module.to`, which would untie a buffer that layers share."""
    for name, tensor in tensors.items():
        tensor.data = tensor.data.to(_dtype_for(model, name, dtype))
    # A view still names its base, and Dynamo fails where their dtypes now differ.
    for layer in model.modules():
        held = (*weights_in(layer, recurse=False), *vars(layer).values())
        for view in (each for each in held if isinstance(each, torch.Tensor)):
            if view._base is not None and view._base.dtype != view.dtype:
                with suppress(RuntimeError):  # TorchScript holds it, and Dynamo stays out of that
                    torch.utils.swap_tensors(view, view.detach())


def _dtype_for(model: nn.Module, name: str, dtype: torch.dtype) -> torch.dtype:
    kept = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if _is_of_diffusers(model) or dtype == torch.float16:  # transformers: only against overflow
        kept += getattr(model, "_keep_in_fp32_modules", None) or ()
    return torch.float32 if any(f".{module}." in f".{name}." for module in kept) else dtype


def _is_of_diffusers(model: nn.Module) -> bool:
    return hasattr(model, "register_to_config")


def _is_quantised(model: nn.Module) -> bool:
    is_packed = (hasattr(weight, "__tensor_flatten__") for _, weight in model.named_parameters())
    return bool(getattr(model, "hf_quantizer", None)) or any(is_packed)


def _has_copies_elsewhere(model: nn.Module) -> bool:
    """Sequential and group offloading restore the weights from copies of their own."""
    is_absent = any(weight.is_meta for _, weight in model.named_parameters())
    return is_absent or is_group_offloaded(model)


def _offloaded(model: nn.Module, name: str) -> torch.Tensor:
    """The weight that accelerate keeps for a placeholder on the meta device."""
    path = name.split(".")
    for depth in reversed(range(len(path))):
        for hook in accelerate_hooks(model.get_submodule(".".join(path[:depth]))):
            if getattr(hook, "offload", False):
                weight: torch.Tensor = hook.weights_map[".".join(path[depth:])]
                return weight
    raise ConfigError(f"{name} of {type(model).__name__} is on the meta device, and has no values")


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())

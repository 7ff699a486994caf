"""Give a pipeline the LoRA that a workload's options name, beside any adapters of its own."""

from itertools import count
from typing import Any

from ...core.errors import ConfigError
from ...core.models.adapters import is_adapter
from .model_files import find_lora, hub_errors
from .parts import modules_of


def load_lora(pipeline: Any, lora: str, scale: float, fuse: bool) -> None:
    if not hasattr(pipeline, "load_lora_weights"):
        raise ConfigError(f"lora: {type(pipeline).__name__} cannot load one")
    own = _adapter_layers(pipeline)
    if any(layer.merged for layer in own):  # such a layer runs no further adapter
        raise ConfigError(
            "lora: the pipeline has a fused LoRA that is still loaded; "
            "call unload_lora_weights() after fuse_lora()"
        )
    active = {layer: list(layer.active_adapters) for layer in own if not layer.disable_adapters}
    taken = {name for names in pipeline.get_list_adapters().values() for name in names}
    # diffusers' own naming, so that an export fits a pipeline that loads the LoRA plainly.
    name = next(name for index in count() if (name := f"default_{index}") not in taken)

    source, file = find_lora(lora)
    with hub_errors(source):
        pipeline.load_lora_weights(source, weight_name=file, adapter_name=name)
    adapters = pipeline.get_list_adapters()
    if not any(name in names for names in adapters.values()):  # diffusers only logs this
        raise ConfigError(f"lora: no weight in {lora} belongs to this model")
    # Loading switches the others off, and `set_adapters` would replace their scales.
    for layer in _adapter_layers(pipeline):
        layer.set_adapter([*active.get(layer, ()), name])
        layer.enable_adapters(True)
        layer.set_scale(name, scale)
    if fuse:
        _fuse(pipeline, components=list(adapters))


def _fuse(pipeline: Any, components: list[str]) -> None:
    from diffusers.loaders.lora_base import LoraBaseMixin

    pipeline.fuse_lora(components=components)  # most pipelines' default is one denoiser alone
    # FLUX's own method would also take back the norms that a Control LoRA brings.
    LoraBaseMixin.unload_lora_weights(pipeline)


def _adapter_layers(pipeline: Any) -> list[Any]:
    modules = modules_of(pipeline).values()
    return [layer for module in modules for layer in module.modules() if is_adapter(layer)]

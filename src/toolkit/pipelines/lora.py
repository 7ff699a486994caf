"""Give a pipeline the LoRA that a workload's options name."""

from typing import Any

from ...core.errors import ConfigError
from .model_files import find_lora, hub_errors


def load_lora(pipeline: Any, lora: str, scale: float, fuse: bool) -> None:
    if not hasattr(pipeline, "load_lora_weights"):
        raise ConfigError(f"lora: {type(pipeline).__name__} cannot load one")
    source, file = find_lora(lora)
    with hub_errors(source):
        pipeline.load_lora_weights(source, weight_name=file)
    if not (adapters := pipeline.get_active_adapters()):  # diffusers only logs this
        raise ConfigError(f"lora: no weight in {lora} belongs to this model")
    pipeline.set_adapters(adapters, scale)
    if fuse:
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()

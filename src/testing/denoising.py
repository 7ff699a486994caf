"""A denoiser and the least pipeline around it, since a cache needs whole generations."""

from typing import Any

import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from torch import nn

_STEPS = 4


def small_denoiser(device: str) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, text_dim=32, ffn_dim=32, num_layers=3
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, 1, 8, 8, device=device),
        "encoder_hidden_states": torch.randn(1, 8, 32, device=device),
        "timestep": torch.zeros(1, device=device),
    }
    return model.to(device).eval(), inputs


class _Pipeline(DiffusionPipeline):  # type: ignore[misc]
    def __init__(self, transformer: nn.Module, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    def __call__(self, timestep: torch.Tensor, **inputs: Any) -> Any:
        """The first step's output, which no cache may approximate."""
        self.scheduler.set_timesteps(_STEPS)
        outputs = [
            self.transformer(**inputs, timestep=torch.full_like(timestep, each))
            for each in self.scheduler.timesteps.tolist()
        ]
        return outputs[0]


class Pipelines:
    """One for each model."""

    def __init__(self) -> None:
        self._by_model: dict[nn.Module, _Pipeline] = {}

    def around(self, model: nn.Module) -> Any:
        if model not in self._by_model:
            self._by_model[model] = _Pipeline(model, FlowMatchEulerDiscreteScheduler())
        return self._by_model[model]

"""A denoiser and the least pipeline around it, since a cache needs whole generations."""

from contextlib import nullcontext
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


class SmallPipeline(DiffusionPipeline):  # type: ignore[misc]
    def __init__(self, transformer: nn.Module, scheduler: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler)

    @classmethod
    def around(cls, transformer: nn.Module) -> "SmallPipeline":
        return cls(transformer, FlowMatchEulerDiscreteScheduler())

    def __call__(self, timestep: torch.Tensor, **inputs: Any) -> Any:
        """Each step's output. No cache may approximate the first."""
        self.scheduler.set_timesteps(_STEPS)
        with getattr(self.transformer, "cache_context", nullcontext)("cond"):
            return [
                self.transformer(**inputs, timestep=torch.full_like(timestep, each))
                for each in self.scheduler.timesteps.tolist()
            ]

"""Keep a pipeline's scheduler from waiting for the GPU between steps."""

from functools import partial
from typing import Any

from diffusers import DDPMScheduler


def keep_timesteps_on_host(pipeline: Any) -> None:
    """DDPM reads its timestep many times a step, and waits each time if that is on a GPU.

    HunyuanDiT's pipeline copies the timestep to the model's device itself. FLUX's loop never waits.
    """
    if type(pipeline).__name__ == "HunyuanDiTPipeline":
        scheduler = pipeline.scheduler
        if type(scheduler) is DDPMScheduler:
            scheduler.set_timesteps = partial(_set_timesteps, scheduler)


def _set_timesteps(
    scheduler: Any,
    num_inference_steps: int | None = None,
    device: object = None,
    timesteps: list[int] | None = None,
) -> None:
    DDPMScheduler.set_timesteps(scheduler, num_inference_steps, "cpu", timesteps)

"""What a scheduler says of a generation: the step under way, and each step's level of noise."""

import inspect
import math
import re
from typing import Any

import torch

from ... import Unsupported

_STOCHASTIC = re.compile(
    r"DDPM|Ancestral|SDE|Sde|LCM|TCD|SCM|UnCLIP|CogVideoXDPM|SASolver|RePaint|Consistency|Stochastic"
)
_CLOSE = 0.01  # a timestep may have been rounded to bfloat16


def require_followable(scheduler: Any) -> None:
    name = type(scheduler).__name__
    if getattr(scheduler, "order", 1) > 1:
        raise Unsupported(
            f"{name} calls the denoiser more than once for a step, which cache:extrapolate cannot "
            "follow; use a scheduler such as Euler, DDIM, UniPC or DPM-Solver++"
        )
    if _adds_noise(scheduler) and _prediction_of(scheduler) is None:
        raise Unsupported(
            f"{name} adds new noise in every step, which cache:extrapolate can follow only for a "
            "model that predicts noise, v or the sample; use a deterministic scheduler"
        )


class NoiseLevels:
    """Of one generation. Creating it copies the scheduler's few numbers to the host."""

    def __init__(self, scheduler: Any) -> None:
        require_followable(scheduler)
        self.timesteps = scheduler.timesteps
        self.is_stochastic = _adds_noise(scheduler)
        self._scheduler, self._values = scheduler, torch.as_tensor(self.timesteps).tolist()
        self._sigmas = _sigmas_of(scheduler, self._values)
        self.levels = self._sigmas
        """The share of noise in the sample, in which outputs are nearest to straight lines."""
        if _prediction_of(scheduler) or max(self._sigmas) > 1 + _CLOSE:
            self.levels = [1 - 1 / (1 + sigma) for sigma in self._sigmas]

    def step_under_way(self, timestep: Any) -> int:
        """The argument is read only where the scheduler does not count, since that waits for it."""
        scheduler = self._scheduler
        if (step := getattr(scheduler, "step_index", None)) is not None:
            return int(step)
        if step := getattr(scheduler, "begin_index", None):
            return int(step)
        if timestep is not None:
            value = float(torch.as_tensor(timestep).max())
            for scaled in (value, 1000 * value):
                nearest = min(self._values, key=lambda each: abs(each - scaled))
                if math.isclose(nearest, scaled, rel_tol=_CLOSE):
                    return self._values.index(nearest)
        if hasattr(scheduler, "step_index"):
            return 0
        raise Unsupported(
            f"cache:extrapolate cannot tell the step: {type(scheduler).__name__} does not count, "
            "and the denoiser's timestep is none of its own"
        )

    def denoising(self, step: int) -> tuple[float, float]:
        """The factors of the output and of the noisy sample whose sum is the clean sample."""
        signal = 1 / math.hypot(1, self._sigmas[step])
        noise = self._sigmas[step] * signal
        return {
            "epsilon": (-noise / signal, 1 / signal),
            "v_prediction": (-noise, signal),
            "sample": (1, 0),
        }[_prediction_of(self._scheduler) or "sample"]


def _sigmas_of(scheduler: Any, timesteps: list[Any]) -> list[float]:
    sigmas = getattr(scheduler, "sigmas", None)
    if sigmas is not None and len(sigmas) >= len(timesteps):
        return [float(sigma) for sigma in sigmas[: len(timesteps)].tolist()]
    if not hasattr(scheduler, "alphas_cumprod"):
        return [each / max(timesteps) for each in timesteps]
    signals = scheduler.alphas_cumprod.cpu()[[int(each) for each in timesteps]].clamp(min=1e-12)
    found: list[float] = ((1 - signals) / signals).sqrt().tolist()
    return found


def _prediction_of(scheduler: Any) -> str | None:
    """Of a model whose samples keep their variance. None for a flow."""
    config = getattr(scheduler, "config", {})
    kind = config.get("prediction_type")
    is_flow = config.get("use_flow_sigmas") or not hasattr(scheduler, "alphas_cumprod")
    return kind if kind in ("epsilon", "v_prediction", "sample") and not is_flow else None


def _adds_noise(scheduler: Any) -> bool:
    config, name = getattr(scheduler, "config", {}), type(scheduler).__name__
    if config.get("stochastic_sampling") or str(config.get("algorithm_type")).startswith("sde"):
        return True
    return bool(_STOCHASTIC.search(name) or ("DDIM" in name and _eta_of_the_call()))


def _eta_of_the_call() -> float:
    """Only the pipeline's call knows it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__call__":
            names = frame.f_locals
            if eta := names.get("eta") or getattr(names.get("block_state"), "eta", None):
                return float(eta)
    return 0

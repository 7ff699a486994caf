"""What a scheduler says of a generation: each step's level of noise, and whether it adds any."""

import math
import re
from itertools import pairwise
from typing import Any

from ... import Unsupported
from ...toolkit.generations import pipeline_call
from ...toolkit.schedule import Schedule

_STOCHASTIC = re.compile(
    r"DDPM|Ancestral|SDE|Sde|LCM|TCD|SCM|UnCLIP|CogVideoXDPM|SASolver|RePaint|Consistency|Stochastic"
)
_CLOSE = 0.01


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


def warm_up_steps(schedule: Schedule) -> int:
    """PNDM begins with steps that take several calls, and lists a timestep again for those."""
    if hasattr(schedule.scheduler, "step_index"):
        return 0
    pairs = enumerate(pairwise(schedule.timesteps))
    return max((index + 2 for index, (first, second) in pairs if first == second), default=0)


class NoiseLevels:
    """Of one generation. Creating it copies the scheduler's few numbers to the host."""

    def __init__(self, schedule: Schedule) -> None:
        self._scheduler = scheduler = schedule.scheduler
        require_followable(scheduler)
        self.is_stochastic = _adds_noise(scheduler) or (_is_ddim(scheduler) and _eta() > 0)
        self.levels = self._sigmas = _sigmas_of(schedule)
        """The share of noise in the sample, in which outputs are nearest to straight lines."""
        if _prediction_of(scheduler) or max(self._sigmas) > 1 + _CLOSE:
            self.levels = [1 - 1 / (1 + sigma) for sigma in self._sigmas]

    @property
    def lengths(self) -> list[float]:
        """About how far each step's output moves the sample."""
        return [abs(a - b) for a, b in pairwise([*self.levels, 0])]

    def denoising(self, step: int) -> tuple[float, float]:
        """The factors of the output and of the noisy sample whose sum is the clean sample."""
        signal = 1 / math.hypot(1, self._sigmas[step])
        noise = self._sigmas[step] * signal
        return {
            "epsilon": (-noise / signal, 1 / signal),
            "v_prediction": (-noise, signal),
            "sample": (1, 0),
        }[_prediction_of(self._scheduler) or "sample"]


def _sigmas_of(schedule: Schedule) -> list[float]:
    scheduler, timesteps = schedule.scheduler, schedule.timesteps
    if len(schedule.sigmas) >= len(timesteps):
        return schedule.sigmas[: len(timesteps)]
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
    return bool(_STOCHASTIC.search(name))


def _is_ddim(scheduler: Any) -> bool:
    return "DDIM" in type(scheduler).__name__


def _eta() -> float:
    """DDIM gets it only after the denoiser's call, so it is read from the pipeline's."""
    if not (caller := pipeline_call()):
        raise Unsupported(
            "outside a pipeline's call, cache:extrapolate cannot see whether DDIM adds noise; "
            "use EulerDiscreteScheduler, or run this loop on a model without the cache"
        )
    return float(caller.variables.get("eta") or 0)

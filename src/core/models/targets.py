"""Choose which parts of a pipeline a backend gets."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ..contract.backend import Call, Target, TargetChoice, attribute_of
from ..contract.workload import Part
from ..errors import ConfigError, unknown
from .capture import Recording


def choose_parts(parts: Sequence[Part], choice: TargetChoice) -> list[Part]:
    if isinstance(choice, str):
        return [part for part in parts if part.default or choice == "all"]
    by_name = {part.name: part for part in parts}
    for name in choice:
        if name not in by_name:
            raise ConfigError(unknown("target", name, by_name))
    return [part for part in parts if part.name in choice]


def with_loop_as_default(parts: Sequence[Part], step: str, calls: Sequence[str]) -> list[Part]:
    """Whatever runs between two steps is a default target. `calls` are names, in their order."""
    steps = [index for index, name in enumerate(calls) if name == step]
    in_loop = set(calls[steps[0] : steps[-1]]) - {step} if steps else set()
    return [replace(part, default=True) if part.name in in_loop else part for part in parts]


def optional_targets(
    parts: Sequence[Part], choice: TargetChoice, step: str, calls: Sequence[str]
) -> set[str]:
    """Defaults outside the denoising loop, such as a decoder: a backend may leave them eager."""
    if isinstance(choice, list):
        return set()
    others = (part for part in parts if part.default and part.name != step)
    return {p.name for p in others if p.method != "forward" or calls.count(p.name) == 1}


def implicit_targets(parts: Sequence[Part], choice: TargetChoice, step: str) -> set[str]:
    """Those that stay eager if a backend has no code for their kind of model."""
    return set() if isinstance(choice, list) else {part.name for part in parts} - {step}


def make_target(pipeline: Any, part: Part, calls: list[Call], device: torch.device) -> Target:
    module = part.module(pipeline)
    forward = getattr(module, attribute_of(module, part.method))
    return Target(part.name, module, part.method, forward, calls, device)


def autocast_of(recording: Recording, device: torch.device) -> AbstractContextManager[object]:
    """To compile under, if the example ran under it."""
    dtype = recording.autocast.get(device.type)
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()

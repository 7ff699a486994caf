"""The software and hardware that a worker ran on."""

import os
import platform
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ..machine import cpu_name
from ..perf_env_vars import PASSIVE_MARK, perf_env_vars

_PACKAGES = ("triton", "diffusers", "transformers")


def describe_environment(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": cpu_name(),
        "cpu": cpu_name(),
        "cpu_threads": torch.get_num_threads(),
        "variables": perf_env_vars(),  # names only: a value may be a secret
    }
    if PASSIVE_MARK in os.environ:
        facts["passive_waiting"] = True
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            # What was imported counts: an editable install's metadata can be stale.
            facts[package] = getattr(sys.modules.get(package), "__version__", 0) or version(package)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts |= {
            "device": card.name,
            "device_total_bytes": card.total_memory,
            "capability": f"{card.major}.{card.minor}",
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
    return facts

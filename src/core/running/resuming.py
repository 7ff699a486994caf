"""Whether a stored run may be continued: only by the same configuration and the same software."""

import hashlib
import json
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..planning.plan import Plan
from ..registry import Registry
from ..results.differences import differences
from ..results.model import Run
from ..secrets import is_setting
from .slots import Slot

_PACKAGES = ("torch", "triton", "diffusers", "transformers")
# They say where and for how long to work, and change no figure.
_MAY_CHANGE = (
    "budget",
    "devices",
    "executor",
    "install",
    "keep_compiled",
    "ray_address",
    "timeout",
)
_MOST_NAMED = 5


def describe_setup(plan: Plan, registry: Registry, slots: Sequence[Slot]) -> dict[str, str]:
    """What shapes the figures and is not in the configuration."""
    setup = {"python": platform.python_version()}
    origins = {*registry.backends.origins.values(), *registry.workloads.origins.values()}
    used = {registry.backends.origins.get(c.spec.name) for c in plan.contenders}
    used |= {registry.workloads.origins.get(cell.case.workload.spec.name) for cell in plan.cells}
    for package in (*_PACKAGES, *sorted(origins & used)):
        with suppress(PackageNotFoundError):
            setup[package] = version(package)
    if plan.settings.executor == "local":
        setup["device"] = ", ".join(sorted({slot.kind for slot in slots}))
    for contender in plan.contenders:
        if contender.pins:
            setup[f"packages of {contender.name}"] = _digest(repr(contender.pins).encode())
        for name, value in contender.variant.env.items():
            if is_setting(name):  # any other may be a secret, which even a digest could give away
                setup[f"{name} of {contender.name}"] = _digest(value.encode(errors="replace"))
    for name in dict.fromkeys(cell.case.workload.spec.name for cell in plan.cells):
        if (file := Path(name.rpartition(":")[0])).is_file():
            setup[f"the code in {file.name}"] = _digest(file.read_bytes())
    return setup


def require_same(stored: Run, plan: Plan, setup: dict[str, str]) -> None:
    now = json.loads(json.dumps(plan.resolved_config()))
    then = stored.config | {"run": stored.config.get("run", {}) | _pick(now["run"], _MAY_CHANGE)}
    changes = [*differences(then, now), *differences(stored.setup, setup)]
    if changes:
        more = f"; and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
        raise ConfigError(
            f"cannot resume {stored.folder}: {'; '.join(changes[:_MOST_NAMED])}{more}"
        )


def _pick(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: table[key] for key in keys}


def _digest(data: bytes) -> str:
    return "digest " + hashlib.sha256(data).hexdigest()[:8]

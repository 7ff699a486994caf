"""Whether a stored run may be continued: only by the same configuration and the same software."""

import json
import os
import platform
from collections import defaultdict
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
from ..secrets import digest, disguised, has_secret_name
from ..steering import steering_variables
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
_AND = " and "


def describe_setup(plan: Plan, registry: Registry, slots: Sequence[Slot]) -> dict[str, str]:
    """What shapes the figures and is not in the configuration."""
    setup = {"python": platform.python_version()}
    origins = {*registry.backends.origins.values(), *registry.workloads.origins.values()}
    used = {registry.backends.origins.get(c.spec.name) for c in plan.contenders}
    used |= {registry.workloads.origins.get(cell.case.workload.spec.name) for cell in plan.cells}
    for package in (*_PACKAGES, *sorted(origins & used)):
        with suppress(PackageNotFoundError):
            setup[package] = version(package)
    setup["device"] = _AND.join(sorted({slot.kind for slot in slots}))
    setup |= {name: disguised(name, os.environ[name]) for name in steering_variables()}
    for contender in {contender.name: contender for contender in plan.contenders}.values():
        if contender.pins:
            setup[f"packages of {contender.name}"] = digest(repr(contender.pins).encode())
        for name, value in contender.variant.env.items():
            if not has_secret_name(name):  # a token may be renewed
                setup[f"{name} of {contender.name}"] = disguised(name, value)
    return setup | _own_code(cell.case.workload.spec.name for cell in plan.cells)


def _own_code(workloads: Iterable[str]) -> dict[str, str]:
    """Files that share a name, as in `v1/model.py` and `v2/model.py`, share a digest."""
    code: dict[str, bytes] = defaultdict(bytes)
    for place in dict.fromkeys(name.rpartition(":")[0] for name in workloads):
        for file in filter(Path.is_file, map(Path, (place, f"{place.replace('.', '/')}.py"))):
            code[file.name] += file.read_bytes()
    return {f"the code in {name}": digest(content) for name, content in code.items()}


def require_same(stored: Run, plan: Plan, setup: dict[str, str]) -> None:
    now = json.loads(json.dumps(plan.resolved_config()))
    then = stored.config | {"run": stored.config.get("run", {}) | _pick(now["run"], _MAY_CHANGE)}
    # Some kinds of device may have left or joined: each case stays with the kind that it began on.
    if set(stored.setup.get("device", "").split(_AND)) & set(setup["device"].split(_AND)):
        setup = setup | {"device": stored.setup["device"]}
    changes = [*differences(then, now), *differences(stored.setup, setup)]
    if changes:
        more = f"; and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
        raise ConfigError(
            f"cannot resume {stored.folder}: {'; '.join(changes[:_MOST_NAMED])}{more}"
        )


def _pick(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: table[key] for key in keys}

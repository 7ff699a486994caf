"""Whether a stored run may be continued: only by the same configuration, software and files."""

import json
import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from typing import Any

from ..config.paths import as_typed
from ..contract.requirements import Requirement
from ..errors import ConfigError
from ..perf_env_vars import perf_env_vars
from ..planning.plan import Plan
from ..registry import Registry
from ..results.differences import differences
from ..results.model import Run
from ..secrets import Secrets, digest, disguised, has_secret_name
from .inputs import INPUT_KEYS, code_digests, entry_files, input_digests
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
    plugins = {registry.backends.origins[s.name] for c in plan.backends for s in c.stack.specs}
    plugins |= {registry.workloads.origins[cell.case.workload.spec.name] for cell in plan.cells}
    for package in (*_PACKAGES, *sorted(plugins | _required_libraries(plan))):
        with suppress(PackageNotFoundError):
            setup[package] = version(package)
    setup["device"] = _AND.join(sorted({slot.kind for slot in slots}))
    setup |= {name: disguised(name, os.environ[name]) for name in perf_env_vars()}
    for backend in {backend.name: backend for backend in plan.backends}.values():
        if backend.pins:
            setup[f"packages of {backend.name}"] = digest(repr(backend.pins).encode())
        for name, value in backend.variant.env.items():
            if not has_secret_name(name):  # a token may be renewed
                setup[f"{name} of {backend.name}"] = disguised(name, value)
    return setup | _input_digests(plan)


def _required_libraries(plan: Plan) -> set[str]:
    """The distributions that plugins wrap, such as torchao, for rows in this interpreter."""
    modules: set[str] = set()
    for cell in (cell for cell in plan.cells if not cell.backend.python):
        stack = cell.backend.stack
        modules.update(cell.case.workload.spec.requires, stack.requires)
        modules.update(stack.environment.unless_importable if stack.environment else ())
    providers = packages_distributions() if modules else {}  # it reads every installed package
    return {name for m in modules for name in providers.get(Requirement.parse(m).package, ())}


def _input_digests(plan: Plan) -> dict[str, str]:
    workloads = [case.workload for case in plan.cases]
    entries = entry_files(workload.spec.name for workload in workloads)
    digests, secrets = (
        input_digests(entries, [*(w.options for w in workloads), plan.settings.prompts]),
        Secrets(),
    )
    return code_digests(entries) | {secrets.hidden_in_data(key): v for key, v in digests.items()}


def require_same(stored: Run, plan: Plan, setup: dict[str, str]) -> None:
    now = json.loads(json.dumps(plan.resolved_config()))
    then = stored.config | {"run": stored.config.get("run", {}) | _pick(now["run"], _MAY_CHANGE)}
    # Some kinds of device may have left or joined: each case stays with the kind that it began on.
    if set(stored.setup.get("device", "").split(_AND)) & set(setup["device"].split(_AND)):
        setup = setup | {"device": stored.setup["device"]}
    # No row was measured without a library that it requires, so one may be installed since.
    # Nor was one made from a file that was not there.
    may_be_added = _required_libraries(plan) | {key for key in setup if key.startswith(INPUT_KEYS)}
    added = may_be_added - stored.setup.keys()
    setup = {key: value for key, value in setup.items() if key not in added}
    # A project may have moved. The digests in `setup` say whether its files are the same.
    changes = [*differences(as_typed(then), as_typed(now)), *differences(stored.setup, setup)]
    if changes:
        more = f"; and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        raise ConfigError(
            f"cannot resume {stored.folder}: {'; '.join(changes[:_MOST_NAMED])}{more}"
        )


def _pick(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: table[key] for key in keys}

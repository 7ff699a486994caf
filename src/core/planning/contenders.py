"""Turn a backend's name into what will run under it."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..config.settings import Config, Variant
from ..config.spelling import as_registered
from ..config.sweeps import grid
from ..config.validation import merge, validate
from ..contract.specs import BackendSpec, WorkloadSpec
from ..errors import ConfigError, unknown
from ..registry import Registry
from ..secrets import Secrets
from .plan import Contender

_PYTHON_VERSION = re.compile(r"3\.\d+(\.\d+)?")


def registered_name(name: str, registry: Registry) -> str:
    """Also of a backend that a plugin makes from its name, such as `dynamo:eager`."""
    name = as_registered(name, registry.backends)
    is_miscased = not registry.find_backend(name) and registry.find_backend(name.lower())
    return name.lower() if is_miscased else name


def with_registered_names(
    variants: Mapping[str, Variant], registry: Registry
) -> dict[str, Variant]:
    """So that `[backends.Inductor]` is the table of `inductor`."""
    renamed = {}
    for typed, variant in variants.items():
        if (name := registered_name(typed, registry)) in renamed:
            raise ConfigError(f"backends.{typed}: {name} is given twice, in different spellings")
        renamed[name] = replace(variant, use=variant.use and registered_name(variant.use, registry))
    return renamed


def make_contenders(name: str, config: Config, registry: Registry) -> list[Contender]:
    """One, or one for each point of the variant's sweep."""
    variant = config.backends.get(name, Variant())
    spec = _backend_spec(name, variant, config, registry)
    shared = {"targets": config.run.targets} if config.run.targets is not None else {}
    given = shared | variant.options
    is_version = bool(variant.python and _PYTHON_VERSION.fullmatch(variant.python))
    unswept = Contender(
        spec,
        checked_options(spec, given, f"backends.{name}.options"),
        name=name,
        variant=variant,
        swept={},
        python=None if is_version else _interpreter(name, variant),
        python_version=variant.python if is_version else None,
        packages=tuple(_absolute(name, package) for package in variant.packages),
    )
    where, secrets = f"backends.{name}.sweep", Secrets()
    contenders = []
    for point, tables in grid(variant.sweep, where):
        options = checked_options(spec, merge(given, tables), where)
        # A label shows the value that ran, not its spelling.
        swept = {k: options.get(k, v) if isinstance(v, str) else v for k, v in point.items()}
        contenders.append(replace(unswept, options=options, swept=secrets.hidden_in_data(swept)))
    if any(contender.options["targets"] == [] for contender in contenders):
        raise ConfigError(f"targets of {name}: the list is empty, so nothing would be compiled")
    return contenders


def checked_options(
    spec: BackendSpec | WorkloadSpec, given: Mapping[str, Any], where: str
) -> dict[str, Any]:
    for key, value in spec.fixed.items():
        if given.get(key, value) != value:
            raise ConfigError(f"{where}.{key}: the name {spec.name} stands for {value!r}")
    kind: type[Any] = spec.options
    return asdict(validate(kind, merge(spec.defaults, {**given, **spec.fixed}), where))


def _backend_spec(name: str, variant: Variant, config: Config, registry: Registry) -> BackendSpec:
    use = variant.use or name
    if use != name and registry.find_backend(name):
        raise ConfigError(
            f"backends.{name}.use: this would show {use}'s work under the name of {name}; "
            "give the variant a name of its own"
        )
    if spec := registry.find_backend(use):
        return spec
    if variant.use:
        problem = f"backends.{name}.use: {unknown('backend', use, registry.backends)}"
    elif name in config.backends:
        problem = f"backends.{name}: {unknown('backend', name, registry.backends)}"
        problem += ' Install its plugin, or define a new name with use = "...".'
    else:
        problem = (
            f"run.backends: {unknown('backend', name, [*registry.backends, *config.backends])}"
        )
    raise ConfigError(problem + "".join(f" Broken plugin {p}." for p in registry.problems))


def _interpreter(name: str, variant: Variant) -> str | None:
    if variant.python is None:
        return None
    if variant.packages:
        raise ConfigError(
            f"backends.{name}: packages are never installed into an interpreter of yours; "
            'leave python out, or give a version such as "3.12"'
        )
    # Never resolve the link: that would leave the virtual environment.
    if found := shutil.which(variant.python):
        return str(Path(found).absolute())
    raise ConfigError(f"backends.{name}.python: no interpreter at {variant.python!r}")


def _absolute(name: str, package: str) -> str:
    if not package.strip() or package.startswith("-") or "\n" in package:
        raise ConfigError(f"backends.{name}.packages: {package!r} is no requirement, URL or path")
    if not package.startswith(("/", ".")):
        return package
    if not Path(package).exists():
        raise ConfigError(f"backends.{name}.packages: there is nothing at {package}")
    return str(Path(package).resolve())

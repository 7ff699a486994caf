"""Turn a backend's name into what will run under it."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config.settings import Config, Variant
from ..config.spelling import as_registered
from ..config.sweeps import MOST_CELLS, grid, grid_size, without
from ..config.validation import merge
from ..contract.specs import KINDS
from ..errors import ConfigError, unknown
from ..registry import Registry
from ..secrets import Secrets
from .plan import BackendConfig
from .stacks import Stack, names_in

_PYTHON_VERSION = re.compile(r"3\.\d+(\.\d+)?")


def row_name(typed: str, variants: Mapping[str, Variant], registry: Registry) -> str:
    """In the letter case of its table or its spec, and with a stack's pieces in their order."""
    name = as_registered(typed, variants)
    if name in variants and variants[name].use and not _is_registered(name, registry):
        return name
    if len(pieces := names_in(name, registry)) == 1:
        return spec.name if (spec := registry.backend(name)) else name
    pieces = [row_name(piece, variants, registry) for piece in pieces]
    pieces = [piece for piece in pieces if piece != registry.baseline().name] or pieces[:1]

    def place(piece: str) -> int:
        use = variants.get(piece, Variant()).use or piece
        with suppress(ConfigError):  # `make_backends` says what is wrong
            return KINDS.index(Stack.named(use, registry).specs[0].kind)
        return len(KINDS)

    return "+".join(sorted(pieces, key=place))


def with_row_names(variants: Mapping[str, Variant], registry: Registry) -> dict[str, Variant]:
    """So that `[backends.Inductor]` is the table of `inductor`."""
    renamed = {}
    for typed, variant in variants.items():
        if (name := row_name(typed, variants, registry)) in renamed:
            raise ConfigError(f"backends.{typed}: {name} is given twice, in different spellings")
        renamed[name] = variant
    return renamed


def make_backends(name: str, config: Config, registry: Registry) -> list[BackendConfig]:
    """One, or one for each point of the variant's sweep."""
    stack, variant = _resolved(name, config, registry, ())
    is_version = bool(variant.python and _PYTHON_VERSION.fullmatch(variant.python))
    unswept = BackendConfig(
        stack=stack,
        name=name,
        variant=variant,
        swept={},
        python=None if is_version else _interpreter(name, variant),
        python_version=variant.python if is_version else None,
        packages=tuple(_absolute(name, package) for package in variant.packages),
    )
    where, secrets = f"backends.{name}.sweep", Secrets()
    if (cells := grid_size(variant.sweep, where)) > MOST_CELLS:
        raise ConfigError(f"this sweep has {cells:,} cells, and the limit is {MOST_CELLS:,}")
    backends = []
    for point, tables in grid(variant.sweep, where):
        swept = stack.with_options(tables, where)
        # A label shows the value that ran, not its spelling.
        shown = {k: swept.options.get(k, v) if isinstance(v, str) else v for k, v in point.items()}
        backends.append(replace(unswept, stack=swept, swept=secrets.hidden_in_data(shown)))
    if any(backend.stack.targets == [] for backend in backends):
        raise ConfigError(f"targets of {name}: the list is empty, so nothing would be compiled")
    return backends


def _resolved(
    name: str, config: Config, registry: Registry, users: tuple[str, ...]
) -> tuple[Stack, Variant]:
    """Its stack with options, and its table with all that it takes from its pieces' tables."""
    variant, where = config.backends.get(name, Variant()), f"backends.{name}.options"
    if name in users:
        raise ConfigError(f"backends.{name}.use: {name} is a stage of itself")
    use = variant.use or name
    names = [row_name(each, config.backends, registry) for each in names_in(use, registry)]
    pieces = [_resolved(each, config, registry, (*users, name)) for each in names if len(names) > 1]
    stack = _stack(name, "+".join(each.name for each, _ in pieces) or use, config, registry)
    if config.run.targets is not None and not pieces:
        stack = stack.with_options({"targets": config.run.targets}, where)
    given = {stage.spec.name: stage for each, _ in pieces for stage in each.stages}
    stack = replace(stack, stages=tuple(given.get(s.spec.name, s) for s in stack.stages))
    for piece, table in (each for each in pieces if not each[0].is_baseline):
        sweep = piece.by_stage(table.sweep, where) if len(stack.stages) > 1 else table.sweep
        sweep = without(sweep, stack.by_stage(merge(variant.options, variant.sweep), where))
        variant = replace(
            variant,
            sweep=merge(sweep, variant.sweep),
            env=table.env | variant.env,
            python=variant.python or table.python,
            packages=list(dict.fromkeys([*table.packages, *variant.packages])),
        )
    return stack.with_options(variant.options, where), variant


def _stack(name: str, use: str, config: Config, registry: Registry) -> Stack:
    variant = config.backends.get(name)
    try:
        stack = Stack.named(use, registry)
    except ConfigError as error:
        if variant and variant.use:
            raise ConfigError(f"backends.{name}.use: {error}") from None
        if "+" in use or registry.backend(use):
            raise ConfigError(
                f"{f'backends.{name}' if variant else 'run.backends'}: {error}"
            ) from None
        broken = "".join(f" Broken plugin {problem}." for problem in registry.problems)
        if variant:
            advice = 'Install its plugin, or define a new name with use = "...".'
            problem = f"backends.{name}: {unknown('backend', name, registry.backends)} {advice}"
        else:
            known = [*registry.backends, *config.backends]
            problem = f"run.backends: {unknown('backend', name, known)}"
        raise ConfigError(problem + broken) from None
    if _is_registered(name, registry) and stack.name != Stack.named(name, registry).name:
        raise ConfigError(
            f"backends.{name}.use: this would show {stack.name}'s work under the name of {name}; "
            "give the variant a name of its own"
        )
    return stack


def _is_registered(name: str, registry: Registry) -> bool:
    """Whether the name stands for something without any table."""
    with suppress(ConfigError):
        return bool(Stack.named(name, registry))
    return False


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

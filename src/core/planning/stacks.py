"""A stack of backends, written `a+b+c`: its stages in the order that works, and their options."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import permutations
from typing import Any, Self

from ..config.spelling import folded
from ..config.validation import merge
from ..contract.backend import TargetChoice
from ..contract.specs import KINDS, BackendSpec, Environment, Kind, StackSpec
from ..errors import ConfigError, unknown
from ..protocol import Recipe
from ..registry import Registry
from .configured import Configured, checked_options


@dataclass(frozen=True)
class Stack:
    name: str
    """Of registered names, in the order of their kinds."""
    stages: tuple[Configured[BackendSpec], ...]

    @classmethod
    def named(cls, text: str, registry: Registry) -> Self:
        """With default options."""
        pieces = [_registered(name, registry) for name in names_in(text, registry)]
        # Eager does nothing, so beside another stage it stands for no compiler.
        pieces = [spec for spec in pieces if not spec.baseline] or pieces[:1]
        pieces.sort(key=lambda spec: KINDS.index(_specs_of(spec, registry)[0].kind))
        specs = [spec for piece in pieces for spec in _specs_of(piece, registry)]
        _require_compatible(specs)
        specs.sort(key=lambda spec: KINDS.index(spec.kind))
        stages = tuple(Configured(spec, {**spec.defaults, **spec.fixed}) for spec in specs)
        return cls("+".join(piece.name for piece in pieces), stages)

    def with_options(self, given: Mapping[str, Any], where: str) -> Self:
        """Over its present ones. An option outside a stage's table goes to each that has it."""
        tables, stages = self.by_stage(given, where), []
        for stage in self.stages:
            spec, key = stage.spec, folded(stage.spec.name)
            shared = {"targets": tables["targets"] if "targets" in tables else self._targets(where)}
            own = merge(stage.options, tables.get(key, {})) | shared
            is_in_table = len(self.stages) > 1 and key in map(folded, given)
            options = checked_options(spec, own, f"{where}.{key}" if is_in_table else where)
            stages.append(Configured(spec, options))
        return type(self)(self.name, tuple(stages))

    def by_stage(self, given: Mapping[str, Any], where: str) -> dict[str, Any]:
        """Options, or a sweep of them, as `targets` and a table for each stage."""
        keys = {folded(stage.spec.name): stage.spec for stage in self.stages}
        tables: dict[str, Any] = {}
        for name, value in sorted(given.items(), key=lambda item: folded(item[0]) not in keys):
            if len(keys) > 1 and folded(name) in keys and isinstance(value, Mapping):
                own = {folded(option): each for option, each in value.items()}
                shared = {"targets": own.pop("targets")} if "targets" in own else {}
                tables = merge(tables, {folded(name): own} | shared)
            elif folded(name) == "targets":
                tables["targets"] = value
            else:
                tables = merge(tables, {key: {name: value} for key in self._owners(name, where)})
        return tables

    @property
    def options(self) -> dict[str, Any]:
        """As they are stored, and as `with_options` takes them back."""
        if len(self.stages) == 1:
            return self.stages[0].options
        return {"targets": self.targets} | {
            folded(stage.spec.name): {k: v for k, v in stage.options.items() if k != "targets"}
            for stage in self.stages
        }

    @property
    def arguments(self) -> dict[str, Any]:
        """The fewest options that `optimize` needs for this stack."""
        arguments: dict[str, Any] = {}
        for stage in self.stages:
            spec = stage.spec
            defaults = asdict(spec.options(**{**spec.defaults, **spec.fixed}))
            for name, value in stage.options.items():
                if value is None or value == defaults.get(name):
                    continue
                if name == "targets" or len(self._owners(name, "")) == 1:
                    arguments[name] = value
                else:
                    arguments.setdefault(folded(spec.name), {})[name] = value
        return arguments

    @property
    def specs(self) -> list[BackendSpec]:
        return [stage.spec for stage in self.stages]

    @property
    def recipes(self) -> dict[Kind, Recipe]:
        return {stage.spec.kind: stage.recipe() for stage in self.stages}

    @property
    def targets(self) -> TargetChoice:
        return self._targets(self.name)

    @property
    def is_baseline(self) -> bool:
        return self.specs[0].baseline

    @property
    def devices(self) -> list[str]:
        first, *others = self.specs
        return [each for each in first.devices if all(each in spec.devices for spec in others)]

    @property
    def requires(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(module for spec in self.specs for module in spec.requires))

    @property
    def env(self) -> dict[str, str]:
        return {name: value for spec in self.specs for name, value in spec.env.items()}

    @property
    def environment(self) -> Environment | None:
        return next((spec.environment for spec in self.specs if spec.environment), None)

    def obstacle(self, device: str) -> str | None:
        return next(filter(None, (s.obstacle(device) for s in self.specs if s.obstacle)), None)

    @property
    def tolerance(self) -> float | None:
        """The stages' errors are independent, so they add in quadrature."""
        declared = [each for each in self._declared("tolerance") if each is not None]
        return math.hypot(*declared) if declared else None

    @property
    def compile_cost(self) -> float:
        return float(sum(self._declared("compile_cost")))

    def _declared(self, field: str) -> list[Any]:
        """A spec gives a value, or a function of its options."""
        return [
            value(stage.spec.options(**stage.options)) if callable(value) else value
            for stage in self.stages
            for value in [getattr(stage.spec, field)]
        ]

    def _targets(self, where: str) -> TargetChoice:
        chosen = (stage.options.get("targets", "default") for stage in self.stages)
        distinct = list({repr(each): each for each in chosen if each != "default"}.values())
        if len(distinct) > 1:
            raise ConfigError(
                f"{where}: the stages have different targets, {distinct[0]!r} and "
                f"{distinct[1]!r}; give the stack its own"
            )
        targets: TargetChoice = distinct[0] if distinct else "default"
        return targets

    def _owners(self, option: str, where: str) -> list[str]:
        known = {
            folded(spec.name): [field.name for field in fields(spec.options)] for spec in self.specs
        }
        owners = [key for key, names in known.items() if folded(option) in map(folded, names)]
        if not owners and len(known) > 1:
            choices = {*known, *(name for names in known.values() for name in names)}
            raise ConfigError(f"{where}: {unknown('key', option, choices)}")
        return owners or list(known)


def names_in(text: str, registry: Registry) -> list[str]:
    """A registered name may itself hold a plus sign."""
    return [text] if text in registry.backends else [name.strip() for name in text.split("+")]


def _registered(name: str, registry: Registry) -> BackendSpec:
    if spec := registry.backend(name):
        return spec
    problems = "".join(f" Broken plugin {problem}." for problem in registry.problems)
    raise ConfigError(unknown("backend", name, registry.backends) + problems)


def _specs_of(spec: BackendSpec, registry: Registry) -> list[BackendSpec]:
    if isinstance(spec, StackSpec):
        return [_registered(name, registry) for name in spec.stages]
    return [spec]


def _require_compatible(specs: Sequence[BackendSpec]) -> None:
    for first, second in permutations(specs, 2):
        pair = f"{first.name} and {second.name} cannot be stacked"
        if first.kind == second.kind:
            raise ConfigError(f"{pair}: both are of the kind {first.kind}, and a stack has one")
        if {second.name, second.kind} & set(first.conflicts):
            raise ConfigError(f"{pair}: {first.name} declares a conflict")
        if first.environment and second.environment:
            raise ConfigError(f"{pair}: each needs an environment of its own")

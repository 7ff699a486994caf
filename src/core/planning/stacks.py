"""A stack of backends, written `a+b+c`: its stages in the order that works, and their options."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple, Self

from ..config.spelling import folded
from ..config.validation import Option, options_in
from ..contract.backend import TargetChoice
from ..contract.specs import KINDS, BackendSpec, Environment, Kind, StackSpec
from ..errors import ConfigError, Key, unknown
from ..protocol import FactoryRef
from ..registry import Registry
from .configured import Configured, configure


class StageOption(NamedTuple):
    kind: Kind
    option: Option


@dataclass(frozen=True)
class Stack:
    names: Mapping[Kind, str]
    """The registered names that it is made of, each under the kind of its first stage."""
    stages: tuple[Configured[BackendSpec], ...]

    @classmethod
    def named(cls, text: str, registry: Registry) -> Self:
        """With only its presets. `with_options` or `configured` resolves the other defaults."""
        pieces = []
        for spec in (_registered(name, registry) for name in names_in(text, registry)):
            specs = _specs_of(spec, registry)
            stages = tuple(Configured(each, {**each.defaults, **each.fixed}) for each in specs)
            pieces.append(cls({specs[0].kind: spec.name}, stages))
        return cls.joined(pieces)

    @classmethod
    def joined(cls, pieces: Sequence["Stack"]) -> Self:
        # Eager does nothing, so beside another stage it stands for no compiler.
        pieces = [piece for piece in pieces if not piece.is_baseline] or pieces[:1]
        stages = [stage for piece in pieces for stage in piece.stages]
        _require_compatible([stage.spec for stage in stages])
        stages.sort(key=lambda stage: KINDS.index(stage.spec.kind))
        return cls({k: v for piece in pieces for k, v in piece.names.items()}, tuple(stages))

    def with_options(self, given: Mapping[str, Any], where: str) -> Self:
        """Over those that it was given before. `where` is what an error calls the table."""
        before = [StageOption(s.spec.kind, option) for s in self.stages for option in s.given]
        return self.configured(before + self.assign(options_in(given, (where,))), (where,))

    def assign(self, options: Iterable[Option]) -> list[StageOption]:
        """An option outside a stage's table goes to each that has it, and `targets` to all."""
        kinds = {folded(spec.name): spec.kind for spec in self.specs}
        tables = kinds if len(kinds) > 1 else {}
        assigned = []
        for option in sorted(options, key=lambda option: folded(option.path[0]) in tables):
            key, (name, *rest), value = option
            own, owners = [option], None
            if folded(name) in tables and (rest or isinstance(value, Mapping)):
                own = [Option(key, tuple(rest), value)] if rest else options_in(value, key)
                owners = [tables[folded(name)]]
            for each in own:
                each = each._replace(path=(folded(each.path[0]), *each.path[1:]))
                if each.path[0] == "targets":
                    takers = list(kinds.values())
                else:
                    takers = owners or self._owners(name, key)
                assigned += [StageOption(kind, each) for kind in takers]
        return assigned

    def configured(self, given: Sequence[StageOption], where: Key) -> Self:
        """With these options alone over its presets, validated, and one choice of targets."""
        stages = [
            configure(spec, [option for kind, option in given if kind == spec.kind], where)
            for spec in self.specs
        ]
        chosen = (stage.options["targets"] for stage in stages)
        distinct = list({repr(each): each for each in chosen if each != "default"}.values())
        if len(distinct) > 1:
            problem = f"the stages have different targets, {distinct[0]!r} and {distinct[1]!r}"
            raise ConfigError.at(where, f"{problem}; give the stack its own")
        shared = {"targets": distinct[0]} if distinct else {}
        return replace(self, stages=tuple(replace(s, options=s.options | shared) for s in stages))

    @property
    def name(self) -> str:
        return "+".join(self.names[kind] for kind in KINDS if kind in self.names)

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
                if name == "targets" or len(self._owners(name, ())) == 1:
                    arguments[name] = value
                else:
                    arguments.setdefault(folded(spec.name), {})[name] = value
        return arguments

    @property
    def specs(self) -> list[BackendSpec]:
        return [stage.spec for stage in self.stages]

    @property
    def factory_refs(self) -> dict[Kind, FactoryRef]:
        return {stage.spec.kind: stage.factory_ref() for stage in self.stages}

    @property
    def targets(self) -> TargetChoice:
        targets: TargetChoice = self.stages[0].options.get("targets", "default")
        return targets

    @property
    def targets_key(self) -> Key:
        """Where the user chose them."""
        given = (option for stage in self.stages for option in reversed(stage.given))
        return next((option.key for option in given if option.path == ("targets",)), ())

    @property
    def is_baseline(self) -> bool:
        return self.specs[0].baseline

    @property
    def skips_work(self) -> bool:
        return any(spec.kind == "cache" or spec.skips_work for spec in self.specs)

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
        """The stages' errors are independent, so they add in quadrature. Skipping is lossy."""
        declared = [each for each in self._declared("tolerance") if each is not None]
        return math.hypot(*declared) if declared or self.skips_work else None

    @cached_property
    def compile_cost(self) -> float:
        usual = (100 if spec.kind == "compiler" else 1 for spec in self.specs)
        costs = zip(self._declared("compile_cost"), usual, strict=True)
        return float(sum(default if cost is None else cost for cost, default in costs))

    def _declared(self, field: str) -> list[Any]:
        """A spec gives a value, or a function of its options."""
        return [
            value(stage.spec.options(**stage.options)) if callable(value) else value
            for stage in self.stages
            for value in [getattr(stage.spec, field)]
        ]

    def _owners(self, option: str, key: Key) -> list[Kind]:
        known = {spec.kind: [field.name for field in fields(spec.options)] for spec in self.specs}
        owners = [kind for kind, names in known.items() if folded(option) in map(folded, names)]
        if not owners and len(known) > 1:
            choices = {name for names in known.values() for name in names}
            choices |= {folded(spec.name) for spec in self.specs}
            raise ConfigError.at(key, unknown("key", option, choices))
        is_fixed = {s.kind: folded(option) in map(folded, s.fixed) for s in self.specs}
        return [kind for kind in owners if not is_fixed[kind]] or owners or list(known)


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
        is_excepted = second.wraps_calls or second.name in first.stacks_with
        if (second.kind in first.conflicts and not is_excepted) or second.name in first.conflicts:
            raise ConfigError(f"{pair}: {first.name} declares a conflict")
        if first.environment and second.environment:
            raise ConfigError(f"{pair}: each needs an environment of its own")

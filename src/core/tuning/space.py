"""What there is to search: the stages, and the backend that a choice of them stands for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..config.settings import Config
from ..config.spelling import folded
from ..contract.specs import KINDS, BackendSpec, StackSpec
from ..errors import ConfigError
from ..planning.availability import missing_requirements
from ..planning.backends import Definitions
from ..planning.plan import BackendConfig, Plan
from ..planning.stacks import Stack, names_in
from ..protocol import Calibration
from ..registry import Registry
from ..results.model import Choice
from .search import Candidate, Stage


def with_stages_listed(config: Config, registry: Registry) -> tuple[Config, dict[str, str]]:
    """Its backends become the stages to search: those that it names, or all that are installed.

    Also returns the stages that are left out, each with the cause.
    """
    if config.sweep:
        raise ConfigError.at(("sweep",), "tune takes one workload at one size; leave it out")
    tables = {name: replace(table, sweep={}) for name, table in config.backends.items()}
    config = replace(config, backends=tables)
    definitions, run = Definitions(config, registry), config.run
    named = [piece for text in run.backends or () for piece in names_in(text, registry)]
    registered = [k for k, spec in registry.backends.items() if not isinstance(spec, StackSpec)]
    stages: dict[str, None] = {}
    unavailable = {}
    for name in named or registered:
        try:
            definition = definitions.resolve(name)
        except ConfigError as error:  # one that needs options of the user's
            if named:
                raise
            unavailable[name] = str(error)
            continue
        if not run.quality_limits and definition.unswept.stack.tolerance is not None:
            if named:
                problem = f"{name} is lossy, so it needs a limit such as --min-psnr"
                raise ConfigError.at(("run", "backends"), problem)
        elif not named and (cause := _why_not_installed(registry.backends[name])):
            unavailable[name] = cause
        else:
            stages[definition.name] = None
    return replace(config, run=replace(run, backends=list(stages))), unavailable


def _why_not_installed(spec: BackendSpec) -> str | None:
    own = spec.environment
    if own and (not own.unless_importable or missing_requirements(own.unless_importable)):
        return "needs an environment of its own, which is built only if --backends names it"
    return missing_requirements(spec.requires)


class Space:
    def __init__(self, plan: Plan, registry: Registry) -> None:
        """`plan` has a row for each stage, so their options are checked."""
        self._definitions = Definitions(plan.config, registry)
        self._has_limits = bool(plan.settings.quality_limits)
        self._case, (self.eager, *others) = plan.cases[0], plan.backends
        self._backends = {each.name: each for each in others if not each.unavailable}
        self.unavailable = {each.name: each.unavailable for each in others if each.unavailable}
        self.stages = [self._stage(name) for name in self._backends]
        self.calibrated: Mapping[str, Sequence[Mapping[str, Any]]] = {}
        """As the eager row has it."""

    def calibrations(self, prompts: Sequence[str], most_s: float) -> list[Calibration]:
        return [
            Calibration(
                name=name,
                stage=backend.stack.stages[-1].factory_ref(),
                strengths=self._strengths(name),
                prompts=prompts,
                most_s=most_s,
            )
            for name, backend in self._backends.items()
            if self._spec(name).calibrated and not backend.python
        ]

    def backend(self, candidate: Candidate) -> BackendConfig:
        if not candidate:
            return self.eager
        choices = sorted(candidate, key=lambda each: KINDS.index(self._spec(each.name).kind))
        joined = self._definitions.resolve("+".join(each.name for each in choices)).unswept
        stack, labels = joined.stack, dict[str, Any]()
        for choice in choices:
            options = self._options(choice)
            if everything := options | self._calibrated_for(choice):
                stack = _with(stack, self._spec(choice.name), everything)
            labels |= {(f"{choice.name}.{k}" if k in labels else k): v for k, v in options.items()}
        # A stage that has an environment of its own takes the others there.
        home = max((self._backends[each.name] for each in choices), key=lambda b: bool(b.python))
        backend = replace(joined, stack=stack, swept=labels, python=home.python, pins=home.pins)
        return backend.for_case(self._case)

    def _stage(self, name: str) -> Stage:
        stack = self._backends[name].stack
        return Stage(
            name=name,
            kind=self._spec(name).kind,
            is_lossy=stack.tolerance is not None,
            skips_work=stack.skips_work,
            compile_cost=stack.compile_cost,
            strengths=len(self._strengths(name)),
            alternatives=len(self._alternatives(name)),
            can_shrink=bool(self._smaller(name)),
            conflicts=frozenset(k for k, b in self._backends.items() if _clash(stack, b.stack)),
        )

    def _spec(self, name: str) -> BackendSpec:
        """Of a variant that is itself a stack, its last stage."""
        return self._backends[name].stack.specs[-1]

    def _options(self, choice: Choice) -> dict[str, Any]:
        strengths = self._strengths(choice.name)
        alternatives = self._alternatives(choice.name) + self._smaller(choice.name)
        chosen = [strengths[choice.strength], *(alternatives[n] for n in choice.alternatives)]
        return {name: value for options in chosen for name, value in options.items()}

    def _calibrated_for(self, choice: Choice) -> dict[str, Any]:
        found = self.calibrated.get(choice.name)
        own = {option.path[0] for option in self._backends[choice.name].stack.stages[-1].given}
        return {k: v for k, v in found[choice.strength].items() if k not in own} if found else {}

    def _strengths(self, name: str) -> list[Mapping[str, Any]]:
        return self._allowed(name, self._spec(name).strengths) or [{}]

    def _allowed(self, name: str, settings: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Not those that override the user's own options, or that lose quality without a limit."""
        stack = self._backends[name].stack
        stage = stack.stages[-1]
        own = {option.path[0] for option in stage.given}
        tried = []
        for options in settings:
            with suppress(ConfigError):  # it contradicts one of the user's
                tried.append((options, _with(stack, stage.spec, options)))
        return [
            options
            for options, changed in tried
            if all(changed.stages[-1].options.get(key) == stage.options.get(key) for key in own)
            if self._has_limits or changed.tolerance is None
        ]

    def _alternatives(self, name: str) -> list[Mapping[str, Any]]:
        """Without those that its preset has already."""
        has = self._backends[name].stack.stages[-1].options.items()
        allowed = self._allowed(name, self._spec(name).alternatives)
        return [options for options in allowed if not all(item in has for item in options.items())]

    def _smaller(self, name: str) -> list[Mapping[str, Any]]:
        return [each for each in self._allowed(name, [self._spec(name).when_too_large]) if each]


def _with(stack: Stack, stage: BackendSpec, options: Mapping[str, Any]) -> Stack:
    given = {folded(stage.name): options} if len(stack.stages) > 1 else options
    return stack.with_options(given, stage.name)


def _clash(first: Stack, second: Stack) -> bool:
    try:
        Stack.joined([first, second])
    except ConfigError:
        return True
    specs = [*first.specs, *second.specs]
    return any(other.name in spec.includes for spec in specs for other in specs)

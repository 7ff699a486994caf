"""From a name in `--backends` to its rows. Each name is resolved once, with its tables."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ..config.limits import require_few_cells
from ..config.settings import Config, Variant
from ..config.spelling import as_registered, folded
from ..config.sweeps import Axis, axes_of, grid_size
from ..config.validation import Option, leaves, options_in
from ..contract.specs import KINDS
from ..errors import ConfigError, Key, unknown
from ..registry import Registry
from ..secrets import Secrets
from .plan import BackendConfig
from .stacks import Stack, StageOption, names_in

_PYTHON_VERSION = re.compile(r"3\.\d+(\.\d+)?")
_LISTED = ("run", "backends")


class _Choice(NamedTuple):
    """One value of a swept option."""

    label: str
    value: Any
    options: list[StageOption]


@dataclass(frozen=True, kw_only=True)
class Definition:
    """What a name stands for: its own table, over the tables of the pieces that it stacks."""

    key: Key
    table: Variant
    pieces: Sequence["Definition"]
    unswept: BackendConfig
    given: list[StageOption]
    axes: list[list[_Choice]]

    @property
    def name(self) -> str:
        return self.unswept.name

    @property
    def size(self) -> int:
        return grid_size(self.axes)

    @cached_property
    def rows(self) -> list[BackendConfig]:
        """One, or one for each point of its sweep."""
        require_few_cells(self.size)
        secrets = Secrets()
        rows = [self._at(point, secrets) for point in product(*self.axes)]
        if empty := next((row.stack for row in rows if row.stack.targets == []), None):
            problem = f"targets of {self.name}: the list is empty, so nothing would be compiled"
            raise ConfigError(problem, key=empty.targets_key)
        return rows

    def stored_tables(self) -> dict[str, dict[str, Any]]:
        """The tables that define it again, by name. The values of `env` may be secrets."""
        table, stack = self.table, self.unswept.stack
        own = {
            "use": "+".join(piece.name for piece in self.pieces) or stack.name,
            # A stack's defaults are resolved in the tables of its pieces.
            "options": table.options if self.pieces else stack.options,
            "env": dict.fromkeys(table.env),
            "python": table.python,
            "packages": [_absolute(package, self.key) for package in table.packages],
            "sweep": table.sweep,
        } | ({"repeats": table.repeats} if table.repeats else {})
        of_pieces = {k: v for piece in self.pieces for k, v in piece.stored_tables().items()}
        return of_pieces | {self.name: own}

    def _at(self, point: Sequence[_Choice], secrets: Secrets) -> BackendConfig:
        if not point:
            return self.unswept
        swept = [option for choice in point for option in choice.options]
        stack = self.unswept.stack.configured(self.given + swept, (*self.key, "sweep"))
        ran = {stage.spec.kind: stage.options for stage in stack.stages}
        labels = {}
        for label, value, options in point:
            labels[label] = value
            # A label shows the value that ran, not its spelling.
            if isinstance(value, str) and len((first := options[0]).option.path) == 1:
                labels[label] = ran[first.kind].get(first.option.path[0], value)
        return replace(self.unswept, stack=stack, swept=secrets.hidden_in_data(labels))


class Definitions:
    """The backends that a configuration can name: registered ones, variants and stacks."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._run, self._variants, self._registry = config.run, config.backends, registry
        self._own_names = {
            name for name, table in config.backends.items() if table.use and not self._stack(name)
        }
        self._resolved: dict[Key, Definition] = {}
        self._tables: dict[Key, str] = {}
        for typed in config.backends:
            if (identity := self._identity(typed)) in self._tables:
                problem = f"{'+'.join(identity)} is given twice, in different spellings"
                raise ConfigError.at(("backends", typed), problem)
            self._tables[identity] = typed
        self.of_tables = [self.resolve(typed) for typed in config.backends]

    def listed(self, names: Iterable[str]) -> list[Definition]:
        """With eager first."""
        found: dict[str, Definition] = {}
        for definition in map(self.resolve, names):
            if (name := definition.name) in found:
                advice = f'Use --repeats, or give it a second name: [backends.again] use = "{name}"'
                raise ConfigError.at(_LISTED, f"{name!r} is listed twice. {advice}")
            found[name] = definition
        eager = self.resolve(self._registry.baseline().name)
        return list(({eager.name: eager} | found).values())

    def resolve(self, typed: str, where: Key = _LISTED, users: Sequence[Key] = ()) -> Definition:
        """`where` is the key that names it, and `users` are the stacks that it is a piece of."""
        identity = self._identity(typed)
        if identity in users:
            raise ConfigError.at(where, f"{typed} is a stage of itself")
        if identity not in self._resolved:
            self._resolved[identity] = self._define(identity, where, (*users, identity))
        return self._resolved[identity]

    def _identity(self, typed: str) -> Key:
        """The same for every spelling and order of a name."""
        if (name := as_registered(typed, self._own_names)) in self._own_names:
            return (name,)
        if len(pieces := names_in(name, self._registry)) == 1:
            return (spec.name if (spec := self._registry.backend(pieces[0])) else name,)
        names = sorted(each for piece in pieces for each in self._identity(piece))
        return tuple(
            [each for each in names if each != self._registry.baseline().name] or names[:1]
        )

    def _define(self, identity: Key, where: Key, users: Sequence[Key]) -> Definition:
        typed = self._tables.get(identity)
        table = Variant() if typed is None else self._variants[typed]
        key = ("backends", typed or "+".join(identity))
        where = (*key, "use") if table.use else where if typed is None else key
        names = names_in(table.use, self._registry) if table.use else identity
        pieces = [self.resolve(name, where, users) for name in names if len(names) > 1]
        pieces.sort(key=lambda piece: KINDS.index(piece.unswept.stack.specs[0].kind))
        stack = self._joined(pieces, where) if pieces else self._registered(names[0], where, key)
        name = self._row_name(identity, table, pieces, stack, where)

        own = stack.assign(options_in(table.options, (*key, "options")))
        axes = [_choices(axis, stack) for axis in axes_of(table.sweep, (*key, "sweep"))]
        working = [piece for piece in pieces if not piece.unswept.stack.is_baseline]
        pinned = own + [option for axis in axes for choice in axis for option in choice.options]
        axes = [axis for piece in working for axis in _inherited(piece, stack, pinned)] + axes
        given = [option for piece in working for option in piece.given]
        if self._run.targets is not None and not working:
            given = stack.assign([Option(("run", "targets"), ("targets",), self._run.targets)])
        variant = _with_environments_of(working, table, key)
        is_version = bool(variant.python and _PYTHON_VERSION.fullmatch(variant.python))
        unswept = BackendConfig(
            stack=stack.configured(given + own, (*key, "options")),
            name=name,
            variant=variant,
            swept={},
            python=None if is_version else _interpreter(variant, key),
            python_version=variant.python if is_version else None,
            packages=tuple(variant.packages),
        )
        return Definition(
            key=key, table=table, pieces=pieces, unswept=unswept, given=given + own, axes=axes
        )

    def _row_name(
        self, identity: Key, table: Variant, pieces: Sequence[Definition], stack: Stack, where: Key
    ) -> str:
        if not table.use:
            return "+".join(piece.name for piece in pieces) or stack.name
        if not (meant := self._stack(name := "+".join(identity))):
            return name
        if meant.name != stack.name:
            problem = f"this would show {stack.name}'s work under the name of {meant.name}"
            raise ConfigError.at(where, f"{problem}; give the variant a name of its own")
        return meant.name

    def _stack(self, name: str) -> Stack | None:
        """What the name stands for without any table."""
        with suppress(ConfigError):
            return Stack.named(name, self._registry)
        return None

    def _joined(self, pieces: Sequence[Definition], where: Key) -> Stack:
        try:
            return Stack.joined([piece.unswept.stack for piece in pieces])
        except ConfigError as error:
            raise ConfigError.at(where, str(error)) from None

    def _registered(self, name: str, where: Key, table: Key) -> Stack:
        registry = self._registry
        if registry.backend(name):
            try:
                return Stack.named(name, registry)
            except ConfigError as error:
                raise ConfigError.at(where, str(error)) from None
        known = {*registry.backends, *(self._variants if where == _LISTED else ())}
        advice = (
            ' Install its plugin, or define a new name with use = "...".' if where == table else ""
        )
        broken = "".join(f" Broken plugin {problem}." for problem in registry.problems)
        raise ConfigError.at(where, unknown("backend", name, known) + advice + broken)


def _choices(axis: Axis, stack: Stack) -> list[_Choice]:
    return [_Choice(".".join(each.path), each.value, stack.assign([each])) for each in axis]


def _inherited(
    piece: Definition, stack: Stack, pinned: Sequence[StageOption]
) -> Iterable[list[_Choice]]:
    """A piece's sweep, without the options to which the stack's own table gives values."""
    paths = {(kind, *leaf.path) for kind, option in pinned for leaf in leaves([option])}
    stages = piece.unswept.stack.specs
    prefix = f"{folded(stages[0].name)}." if len(stages) == 1 < len(stack.stages) else ""
    for axis in piece.axes:
        swept = {(kind, *option.path) for choice in axis for kind, option in choice.options}
        if not any(a[: len(b)] == b[: len(a)] for a in swept for b in paths):
            yield [choice._replace(label=prefix + choice.label) for choice in axis]


def _with_environments_of(pieces: Sequence[Definition], table: Variant, key: Key) -> Variant:
    env: Mapping[str, str] = {}
    python, packages = table.python, []
    for variant in (piece.unswept.variant for piece in pieces):
        env, python = {**variant.env, **env}, python or variant.python
        packages += variant.packages
    packages += [_absolute(package, key) for package in table.packages]
    return replace(
        table, env={**env, **table.env}, python=python, packages=list(dict.fromkeys(packages))
    )


def _interpreter(variant: Variant, table: Key) -> str | None:
    if variant.python is None:
        return None
    if variant.packages:
        raise ConfigError.at(
            table,
            "packages are never installed into an interpreter of yours; "
            'leave python out, or give a version such as "3.12"',
        )
    # Never resolve the link: that would leave the virtual environment.
    if found := shutil.which(variant.python):
        return str(Path(found).absolute())
    raise ConfigError.at((*table, "python"), f"no interpreter at {variant.python!r}")


def _absolute(package: str, table: Key) -> str:
    if not package.strip() or package.startswith("-") or "\n" in package:
        raise ConfigError.at((*table, "packages"), f"{package!r} is no requirement, URL or path")
    if not package.startswith(("/", ".")):
        return package
    if not Path(package).exists():
        raise ConfigError.at((*table, "packages"), f"there is nothing at {package}")
    return str(Path(package).resolve())

"""A plugin's spec with its options."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Generic, TypeVar

from ..config.spelling import folded
from ..config.validation import Option, merge, validate
from ..contract.specs import STORED_IF_SET, BackendSpec, WorkloadSpec
from ..errors import ConfigError, Key
from ..protocol import FactoryRef
from ..secrets import Secrets

S = TypeVar("S", BackendSpec, WorkloadSpec)


@dataclass(frozen=True)
class Configured(Generic[S]):
    spec: S
    options: dict[str, Any]
    given: Sequence[Option] = field(default=(), compare=False)
    """What the user wrote, to name the key if the plugin's own check refuses the options."""

    @cached_property
    def public_options(self) -> dict[str, Any]:
        """As they are stored: a token may have been passed as an option."""
        return Secrets().hidden_in_data(self.options)

    def factory_ref(self, factory: str | None = None) -> FactoryRef:
        kind = self.spec.options
        options_type = f"{kind.__module__}:{kind.__qualname__}"
        return FactoryRef(factory or self.spec.factory, options_type, self.options)


def configure(spec: S, given: Sequence[Option], where: Key) -> Configured[S]:
    """The one place where a plugin's options are merged over its preset and validated."""
    fixed = {folded(name): value for name, value in spec.fixed.items()}
    for key, path, value in given:
        if (name := folded(path[0])) in fixed and value != fixed[name]:
            raise ConfigError.at(key, f"the name {spec.name} stands for {fixed[name]!r}")
    kind: type[Any] = spec.options
    options = validate(kind, given, where, merge(spec.defaults, spec.fixed))
    unset = {
        f.name
        for f in fields(kind)
        if f.metadata == STORED_IF_SET and getattr(options, f.name) is None
    }
    return Configured(spec, {k: v for k, v in asdict(options).items() if k not in unset}, given)

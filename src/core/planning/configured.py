"""A plugin's spec with its options."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from ..config.validation import merge, validate
from ..contract.specs import BackendSpec, WorkloadSpec
from ..errors import ConfigError
from ..protocol import Recipe
from ..secrets import Secrets

S = TypeVar("S", BackendSpec, WorkloadSpec)


@dataclass(frozen=True)
class Configured(Generic[S]):
    spec: S
    options: dict[str, Any]

    @cached_property
    def public_options(self) -> dict[str, Any]:
        """As they are stored: a token may have been passed as an option."""
        return Secrets().hidden_in_data(self.options)

    def recipe(self, factory: str | None = None) -> Recipe:
        kind = self.spec.options
        options_type = f"{kind.__module__}:{kind.__qualname__}"
        return Recipe(factory or self.spec.factory, options_type, self.options)


def checked_options(
    spec: BackendSpec | WorkloadSpec, given: Mapping[str, Any], where: str
) -> dict[str, Any]:
    for key, value in spec.fixed.items():
        if given.get(key, value) != value:
            raise ConfigError(f"{where}.{key}: the name {spec.name} stands for {value!r}")
    kind: type[Any] = spec.options
    return asdict(validate(kind, merge(spec.defaults, {**given, **spec.fixed}), where))

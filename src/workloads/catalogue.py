"""Each named model as a registered workload. Listing them imports no torch."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from .. import Workload, WorkloadSpec
from .denoiser_configs import of_named
from .models import MODELS
from .models.definition import NamedModel
from .options import NamedOptions

REQUIRES = ("diffusers", "transformers", "accelerate")


@dataclass(frozen=True)
class _Entry:
    model: NamedModel

    @property
    def factory(self) -> Callable[..., Workload]:
        """Imports this model's classes now, so that its build time does not include them."""
        from .from_config import import_class
        from .named import NamedPipeline

        import_class("diffusers", self.model.pipeline)
        for component in self.model.components.values():
            import_class(component.library, component.class_name)
        return partial(NamedPipeline, self.model)

    def check(self, options: NamedOptions) -> list[str]:
        from .checks import check_named

        return check_named(self.model, options)

    def denoiser_config(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return of_named(self.model, options)


# A spec names its code by an import string, so each model must be an attribute.
ENTRIES = SimpleNamespace(**{re.sub(r"\W", "_", model.name): _Entry(model) for model in MODELS})


def model_specs() -> Iterator[WorkloadSpec]:
    for attribute, entry in vars(ENTRIES).items():
        model = entry.model
        yield WorkloadSpec(
            model.name,
            f"{__name__}:ENTRIES.{attribute}.factory",
            check=f"{__name__}:ENTRIES.{attribute}.check",
            denoiser_config=f"{__name__}:ENTRIES.{attribute}.denoiser_config",
            description=model.description,
            options=model.options,
            defaults=model.defaults,
            requires=REQUIRES + model.requires,
            resizable=True,
            **model.spec_fields,
        )

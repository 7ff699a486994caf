"""A run with nothing left to decide."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from .config import RunSettings, Variant
from .contract.specs import BackendSpec, WorkloadSpec
from .environments.request import without_credentials
from .protocol import Job, Recipe

S = TypeVar("S", BackendSpec, WorkloadSpec)


@dataclass(frozen=True)
class Configured(Generic[S]):
    """A spec and its validated options."""

    spec: S
    options: dict[str, Any]

    def recipe(self, factory: str | None = None) -> Recipe:
        kind = self.spec.options
        options_type = f"{kind.__module__}:{kind.__qualname__}"
        return Recipe(factory or self.spec.factory, options_type, self.options)


@dataclass(frozen=True, kw_only=True)
class Contender(Configured[BackendSpec]):
    """A backend under the name of its row."""

    name: str
    variant: Variant
    python: str | None
    """The interpreter, if not the current one."""
    python_version: str | None
    packages: tuple[str, ...]
    pins: tuple[str, ...] = ()
    """What its environment holds, once that is built."""
    unavailable: str | None = None

    @property
    def env(self) -> Mapping[str, str]:
        return {**self.spec.env, **self.variant.env}

    @property
    def may_run_elsewhere(self) -> bool:
        return bool(self.variant.python or self.packages or self.spec.environment)

    @property
    def tolerance(self) -> float | None:
        declared = self.spec.tolerance
        return declared(self.spec.options(**self.options)) if callable(declared) else declared


@dataclass(frozen=True)
class Plan:
    settings: RunSettings
    workload: Configured[WorkloadSpec]
    contenders: list[Contender]
    device: str
    dtype: str

    @property
    def params(self) -> dict[str, Any]:
        """All that shapes eager's work."""
        return {
            **self.workload.options,
            "device": device_type(self.device),
            "dtype": self.dtype,
            "matmul_precision": self.settings.matmul_precision,
        }

    def row_id(self, contender: Contender) -> str:
        identity = json.dumps([contender.spec.name, contender.options, self.params], sort_keys=True)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return f"{self.workload.spec.name}/{contender.name}/{digest}"

    def job(self, contender: Contender) -> Job:
        tolerance, cap = contender.tolerance, self.settings.max_tolerance
        return Job(
            backend=contender.recipe(),
            workload=self.workload.recipe(),
            requires=self.workload.spec.requires + contender.spec.requires,
            is_baseline=contender.spec.baseline,
            tolerance=min(tolerance, cap) if tolerance and cap else tolerance,
            device=self.device,
            dtype=self.dtype,
            matmul_precision=self.settings.matmul_precision,
            samples=self.settings.samples,
            generations=self.settings.generations,
            warmup_generations=self.settings.warmup_generations,
            strict=self.settings.strict,
            profile=self.settings.profile,
            resolutions=self.settings.further_sizes,
            save=self.settings.keep_compiled or self.settings.warm_start,
        )

    def resolved_config(self) -> dict[str, Any]:
        """The configuration that repeats this run. `env` values may be secrets, and stay out."""
        run = asdict(self.settings) | {
            "workload": self.workload.spec.name,
            "backends": [contender.name for contender in self.contenders],
            "device": self.device,
            "dtype": self.dtype,
            "out": None,
        }
        backends = {
            contender.name: {
                "use": contender.spec.name,
                "options": contender.options,
                "env": dict.fromkeys(contender.variant.env),
                "python": contender.variant.python,
                "packages": [without_credentials(package) for package in contender.packages],
            }
            for contender in self.contenders
        }
        return {"run": run, "workload": self.workload.options, "backends": backends}


def device_type(device: str) -> str:
    return device.partition(":")[0]

"""A run with nothing left to decide."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from ..config.paths import as_typed, with_starting_folder
from ..config.settings import Config, RunSettings, Variant
from ..contract.specs import WorkloadSpec
from ..protocol import Calibration, Job, QualityRequest
from ..results.model import labelled
from ..secrets import Secrets
from .configured import Configured
from .stacks import Stack


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """A stack under the name of its row."""

    stack: Stack
    name: str
    variant: Variant
    """Its table, with the variables, interpreter and packages of a stack's pieces."""
    swept: dict[str, Any]
    python: str | None
    """The interpreter, if not the current one."""
    python_version: str | None
    packages: tuple[str, ...]
    pins: tuple[str, ...] = ()
    """What its environment holds, once that is built."""
    unavailable: str | None = None

    @property
    def env(self) -> Mapping[str, str]:
        return {**self.stack.env, **self.variant.env}

    @property
    def is_built(self) -> bool:
        """Whether its `python`, if it has one, is of the harness's making."""
        return bool(self.python_version or not self.variant.python)

    @property
    def may_run_elsewhere(self) -> bool:
        return bool(self.variant.python or self.packages or self.stack.environment)

    def repeats(self, of_the_run: int) -> int:
        return self.variant.repeats or of_the_run

    def for_case(self, case: "Case") -> "BackendConfig":
        return self._when_offloaded if case.workload.options.get("offload") else self

    @cached_property
    def _when_offloaded(self) -> "BackendConfig":
        stages = [
            replace(stage, options={**stage.spec.when_offloaded, **stage.options})
            for stage in self.stack.stages
        ]
        return replace(self, stack=replace(self.stack, stages=tuple(stages)))

    @cached_property
    def public_options(self) -> dict[str, Any]:
        """As they are stored: a token may have been passed as an option."""
        return Secrets().hidden_in_data(self.stack.options)


@dataclass(frozen=True)
class Case:
    """What eager and every backend of one comparison run."""

    workload: Configured[WorkloadSpec]
    device: str
    dtype: str
    matmul_precision: str
    swept: dict[str, Any]

    @cached_property
    def params(self) -> dict[str, Any]:
        """All that shapes eager's work."""
        run = {
            "device": self.device,
            "dtype": self.dtype,
            "matmul_precision": self.matmul_precision,
        }
        return self.workload.public_options | run


@dataclass(frozen=True)
class Cell:
    """One row to be."""

    case: Case
    backend: BackendConfig

    @cached_property
    def id(self) -> str:
        case, backend = self.case, self.backend
        identity = json.dumps(
            [backend.stack.name, backend.public_options, as_typed(case.params)], sort_keys=True
        )
        digest = hashlib.sha256(identity.encode()).hexdigest()[:10]
        return f"{as_typed(case.workload.spec.name)}/{backend.name}/{digest}"

    @property
    def label(self) -> str:
        return labelled(self.backend.name, self.backend.swept | self.case.swept)


@dataclass(frozen=True)
class Plan:
    config: Config
    cells: list[Cell]
    device: str
    backend_tables: dict[str, dict[str, Any]]
    """Those of its rows, and of the pieces of its stacks, as they are stored."""
    quality: QualityRequest
    calibrations: Sequence[Calibration] = ()
    """For its eager row to make."""

    @property
    def settings(self) -> RunSettings:
        return self.config.run

    @property
    def cases(self) -> list[Case]:
        return list({id(cell.case): cell.case for cell in self.cells}.values())

    @property
    def backends(self) -> list[BackendConfig]:
        return list({id(cell.backend): cell.backend for cell in self.cells}.values())

    def job(self, cell: Cell) -> Job:
        case, backend, settings = cell.case, cell.backend, self.settings
        tolerance, cap = backend.stack.tolerance, settings.max_tolerance
        is_asked_for = self.quality.is_asked_for and not backend.stack.is_baseline
        return Job(
            stages=backend.stack.factory_refs,
            targets=backend.stack.targets,
            workload=case.workload.factory_ref(),
            requires=case.workload.spec.requires + backend.stack.requires,
            is_baseline=backend.stack.is_baseline,
            tolerance=min(tolerance, cap) if tolerance and cap else tolerance,
            device=case.device,
            dtype=case.dtype,
            matmul_precision=case.matmul_precision,
            samples=settings.samples,
            generations=settings.generations,
            warmup_generations=settings.warmup_generations,
            strict=settings.strict,
            profile=settings.profile,
            resolutions=settings.further_sizes,
            quality=self.quality if tolerance is not None or is_asked_for else None,
            calibrations=self.calibrations if backend.stack.is_baseline else (),
            save=(settings.keep_compiled or settings.warm_start) and not backend.stack.is_baseline,
        )

    def resolved_config(self) -> dict[str, Any]:
        """The configuration that repeats this run. `env` values may be secrets, and stay out."""
        first, sweep = self.cells[0].case, dict(self.config.sweep)
        names = list(dict.fromkeys(backend.name for backend in self.backends))
        run = asdict(self.settings) | {"backends": names, "device": self.device}
        run |= {"out": None, "resume": False, "dry_run": False}
        workload = dict(self.config.workload)
        if "workload" not in sweep:  # each workload has defaults of its own
            run |= {"workload": first.workload.spec.name, "dtype": first.dtype}
            # A swept table is merged over the given one, so the first case's must not stay.
            workload = {
                name: workload[name] if name in sweep else value
                for name, value in first.workload.options.items()
                if name not in sweep or name in workload
            }
        tables = {"run": run, "workload": workload, "backends": self.backend_tables, "sweep": sweep}
        return Secrets().hidden_in_data(self.located(tables))

    def located(self, tables: Mapping[str, Any]) -> dict[str, Any]:
        """With paths that hold from any folder."""
        specs = (case.workload.spec for case in self.cases)
        return with_starting_folder(tables, (s.name for s in specs if s.name in s.fixed.values()))

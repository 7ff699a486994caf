"""What the parent and a worker say to each other, through files in the job's folder."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from .contract.backend import TargetChoice
from .contract.specs import Kind, Medium
from .machine_limits import MachineLimit
from .results.figures import Facts, Figures, Findings
from .results.model import Status

JOB_FILE = "job.json"
METADATA_FILE = "ticket.json"
EVENTS_FILE = "events.jsonl"
OUTCOME_FILE = "outcome.json"
LOG_FILE = "worker.log"
IMAGE_FILE = "image.png"
VIDEO_FILE = "video.webp"
WORST_PAIR_FILE = "worst.png"
TRACE_FILE = "profile.pt.trace.json.gz"  # TensorBoard looks for this ending

WORKER_MODULE = f"{__package__}.worker"
FIRST_PHASE = "imports"
SANDBOX_VARIABLE = "BENCH_BACKENDS_SANDBOX"
FAMILY_VARIABLE = "BENCH_BACKENDS_WORKER"
"""Unique to each worker, and inherited by all that it starts."""


def job_imports(workload: FactoryRef) -> list[str]:
    """All of a job's first phase. Its backend is not among them: that import is compile time."""
    return [f"{WORKER_MODULE}.benchmark", workload.factory, "torch._dynamo"]


def log_phase(folder: Path, phase: str) -> None:
    """Say that a phase begins. Parent and worker write the same monotonic clock."""
    with (folder / EVENTS_FILE).open("a", encoding="utf-8") as events:
        events.write(json.dumps({"phase": phase, "time": time.monotonic()}) + "\n")


@dataclass(frozen=True)
class FactoryRef:
    """Code by its import string, and the validated options to call it with."""

    factory: str
    options_type: str
    options: dict[str, Any]

    def load_factory(self) -> Any:
        return resolve_name(self.factory)

    def load_options(self) -> Any:
        return resolve_name(self.options_type)(**self.options)

    @property
    def packages(self) -> set[str]:
        """The top-level packages that a worker must be able to import."""
        return {path.split(":")[0].split(".")[0] for path in (self.factory, self.options_type)}


class Metric(NamedTuple):
    factory: str
    higher_is_better: bool
    limit: float | None
    limits_for_caches: Sequence[float] | None
    floor: float | None
    medium: Medium


@dataclass(frozen=True, kw_only=True)
class QualityRequest:
    prompts: Sequence[str]
    metrics: Mapping[str, Metric]
    is_asked_for: bool
    """Whether the user set any of it. It is then measured on random weights too."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Of a stage, on eager's model."""

    name: str
    stage: FactoryRef
    strengths: Sequence[Mapping[str, Any]]
    prompts: Sequence[str]
    most_s: float


@dataclass(frozen=True, kw_only=True)
class Job:
    stages: Mapping[Kind, FactoryRef]
    """In the order in which they are applied."""
    targets: TargetChoice = "default"
    workload: FactoryRef
    requires: tuple[str, ...] = ()
    is_baseline: bool = False
    tolerance: float | None = None
    device: str
    dtype: str
    matmul_precision: str
    samples: int | None = None
    generations: int | None = None
    warmup_generations: int = 1
    strict: bool = False
    profile: bool = False
    resolutions: Sequence[Sequence[int]] = ()
    """Each a height and a width."""
    other_prompt_length: bool = True
    quality: QualityRequest | None = None
    calibrations: Sequence[Calibration] = ()
    save: bool = False
    load_from: str | None = None
    records: str | None = None
    """The folder that the workers of one case and environment share, for what eager does."""

    @property
    def factory_refs(self) -> list[FactoryRef]:
        return [*self.stages.values(), *(each.stage for each in self.calibrations), self.workload]

    @property
    def packages(self) -> set[str]:
        """Those that another interpreter must borrow from this one."""
        metrics = self.quality.metrics.values() if self.quality else ()
        factory_refs = [
            *self.factory_refs,
            *(FactoryRef(each.factory, each.factory, {}) for each in metrics),
        ]
        return {package for factory_ref in factory_refs for package in factory_ref.packages}

    def timing_only(self) -> Job:
        """For further turns of a row, which need not do again what is done once."""
        return replace(self, profile=False, resolutions=(), quality=None, save=False)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Job:
        stages = {kind: FactoryRef(**factory_ref) for kind, factory_ref in data["stages"].items()}
        calibrations = [
            Calibration(**each | {"stage": FactoryRef(**each["stage"])})
            for each in data["calibrations"]
        ]
        workload = FactoryRef(**data["workload"])
        job = replace(cls(**data), stages=stages, calibrations=calibrations, workload=workload)
        if quality := data.get("quality"):
            metrics = {name: Metric(*metric) for name, metric in quality["metrics"].items()}
            return replace(job, quality=QualityRequest(**quality | {"metrics": metrics}))
        return job


@dataclass(kw_only=True)
class Outcome(Findings, Facts):
    """What one worker found."""

    status: Status = "ok"
    reason: str | None = None
    machine_limit: MachineLimit | None = None
    """What the machine ran out of, if that is why it failed."""
    timeout_s: float | None = None
    """The timeout that ended it."""
    measured: Figures | None = None
    eager_step_ms: float | None = None
    compile_s: float | None = None
    warnings: list[str] = field(default_factory=list)

    def reject(self, status: Status, fault: str | None) -> None:
        """The first fault is the one that is reported."""
        if fault and self.status == "ok":
            self.status, self.reason = status, fault


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    index: int = 0
    uuid: str = ""


@dataclass(frozen=True)
class Check:
    key: str
    """The part of the configuration that it checks."""
    factory_ref: FactoryRef


@dataclass(kw_only=True)
class ProbeReport:
    """What a short process with torch found out before the run."""

    gpus: list[Gpu] = field(default_factory=list)
    rejection: str | None = None
    answers: list[list[str] | None] = field(default_factory=list)
    """One for each check; None for one that crashed."""

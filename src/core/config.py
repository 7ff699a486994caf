"""The keys of `bench.toml`, checked. Options are checked later, against their plugin's spec."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from .contract.backend import TargetChoice
from .errors import ConfigError, require_choice, require_positive, unknown
from .validation import merge, validate

DTYPES = ("float32", "bfloat16", "float16")
_RESOLUTION = re.compile(r"([1-9]\d*) ?[xX×] ?([1-9]\d*)")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The `[run]` table: what is the same for every backend."""

    workload: str | None = None
    backends: list[str] | None = None
    targets: TargetChoice | None = None
    device: str | None = None
    dtype: str | None = None
    matmul_precision: str = "highest"
    samples: int | None = None
    generations: int | None = None
    warmup_generations: int = 1
    repeats: int = 1
    warm_start: bool = False
    resolutions: list[str] = field(default_factory=list)
    strict: bool = False
    profile: bool = False
    keep_compiled: bool = True
    max_tolerance: float | None = None
    install: bool = True
    timeout: float = 3600
    out: str | None = None

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("matmul_precision", self.matmul_precision, ("highest", "high", "medium"))
        require_positive(self, "warmup_generations", "repeats", "max_tolerance", "timeout")
        for name in ("samples", "generations"):
            if (count := getattr(self, name)) is not None and count < 2:
                raise ValueError(f"{name} must be at least 2 to give an interval, got {count}")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise ValueError(unknown("device", self.device, ("cpu", "cuda", "cuda:N")))
        for resolution in self.resolutions:
            if not _RESOLUTION.fullmatch(resolution):
                raise ValueError(f"resolutions: expected WIDTHxHEIGHT, got {resolution!r}")
        if self.backends == []:
            raise ValueError("backends is empty; name at least one, or leave it out")
        for name, times in Counter(self.backends).items():
            if times > 1:
                raise ValueError(
                    f"{name!r} is listed twice in backends. Use --repeats, "
                    f'or give it a second name: [backends.again] use = "{name}"'
                )

    @property
    def further_sizes(self) -> list[tuple[int, int]]:
        """The `resolutions`, each as a height and a width."""
        matches = map(_RESOLUTION.fullmatch, self.resolutions)
        return [(int(match[2]), int(match[1])) for match in matches if match]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A `[backends.NAME]` table: options for a registered backend, or a new name for one."""

    use: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    packages: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env: {name!r} cannot be set as an environment variable")


@dataclass(frozen=True)
class Config:
    run: RunSettings
    workload: Mapping[str, Any]
    backends: Mapping[str, Variant]


def parse_config(*layers: Mapping[str, Any]) -> Config:
    """Later layers of tables override earlier ones."""
    known = ("run", "workload", "backends")
    for name, table in (item for layer in layers for item in layer.items()):
        if name not in known:
            hint = " That key belongs in [run]." if name in RunSettings.__annotations__ else ""
            raise ConfigError(unknown("table", name, known) + hint)
        if not isinstance(table, Mapping):
            hint = f" To choose the {name}, set run.{name}." if name != "run" else ""
            raise ConfigError(f"{name}: expected a table, got {table!r}.{hint}")
    tables: Mapping[str, Any] = reduce(merge, layers, {})
    run = dict(tables.get("run", {}))
    for key in ("backends", "resolutions"):
        if isinstance(run.get(key), str):
            run[key] = [item.strip() for item in run[key].split(",") if item.strip()]
    return Config(
        run=validate(RunSettings, run, "run"),
        workload=tables.get("workload", {}),
        backends={
            name: validate(Variant, table, f"backends.{name}")
            for name, table in tables.get("backends", {}).items()
        },
    )

"""The workloads and shapes of a run: one case, or one for each point of `[sweep]`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..config.settings import Config, RunSettings, parse_resolution
from ..config.spelling import as_registered, plain_setting
from ..config.sweeps import Point, grid
from ..config.validation import merge, validate
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError
from ..registry import Registry
from ..secrets import Secrets
from .availability import missing_requirements
from .contenders import checked_options
from .plan import Case, Configured

_OF_THE_RUN = ("workload", "dtype", "matmul_precision")


@dataclass(frozen=True)
class OpenCase:
    """A case whose options are checked, before the device is known."""

    workload: Configured[WorkloadSpec]
    settings: RunSettings
    swept: Point

    def on(self, device: str) -> Case:
        spec, settings = self.workload.spec, self.settings
        dtype = settings.dtype or (spec.cuda_dtype if device == "cuda" else spec.cpu_dtype)
        return Case(self.workload, device, dtype, settings.matmul_precision, self.swept)


def open_cases(config: Config, registry: Registry, default: str = "") -> Iterator[OpenCase]:
    """`default` is the workload to take if none is named."""
    specs: dict[str, WorkloadSpec] = {}
    secrets = Secrets()
    shared = {key: getattr(config.run, key) for key in _OF_THE_RUN}
    for point, tables in grid(config.sweep, "sweep"):
        own = {key: plain_setting(key, tables.pop(key)) for key in _OF_THE_RUN if key in tables}
        settings = validate(RunSettings, shared | own, "sweep") if own else config.run
        name = settings.workload or default
        if name not in specs:
            specs[name] = _spec(name, registry, "sweep" if "workload" in own else "run")
        if "resolution" in tables:
            size = parse_resolution(tables.pop("resolution"), "sweep.resolution")
            tables |= dict(zip(("height", "width"), size, strict=True))
        options = _options(specs[name], config, tables)
        swept = {key: own.get(key, options.get(key, value)) for key, value in point.items()}
        yield OpenCase(Configured(specs[name], options), settings, secrets.hidden_in(swept))


def _spec(name: str, registry: Registry, table: str) -> WorkloadSpec:
    try:
        spec = registry.workload(as_registered(name, registry.workloads))
    except ConfigError as error:
        raise ConfigError(f"{table}.workload: {error}") from None
    if missing := missing_requirements(spec.requires):
        raise ConfigError(f"{table}.workload: {spec.name} {missing}")
    return spec


def _options(spec: WorkloadSpec, config: Config, swept: dict[str, Any]) -> dict[str, Any]:
    try:
        options = checked_options(spec, merge(config.workload, swept), "workload")
    except ConfigError as error:
        if any(key in str(error).partition("Choices")[0] for key in swept):
            raise ConfigError(str(error).replace("workload", "sweep", 1)) from None
        raise
    for height, width in config.run.further_sizes:
        if not spec.resizable:
            raise ConfigError(f"run.resolutions: {spec.name} is built for one resolution")
        if (height, width) == (options["height"], options["width"]):
            raise ConfigError(f"run.resolutions: {width}x{height} is the workload's own")
        checked_options(spec, options | {"height": height, "width": width}, "run.resolutions")
    return options

"""The workloads and shapes of a run: one case, or one for each point of `[sweep]`."""

from collections.abc import Iterator, Mapping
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
from .configured import Configured, checked_options
from .plan import Case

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
    _require_sweepable(config.sweep)
    for point, tables in grid(config.sweep, "sweep"):
        own = {key: plain_setting(key, tables.pop(key)) for key in _OF_THE_RUN if key in tables}
        settings = validate(RunSettings, shared | own, "sweep") if own else config.run
        name = settings.workload or default
        if name not in specs:
            specs[name] = _spec(name, registry, "sweep" if "workload" in own else "run")
        if "resolution" in tables:
            height, width = parse_resolution(tables.pop("resolution"), "sweep.resolution")
            tables |= {"height": height, "width": width}
            point["resolution"] = f"{width}x{height}"
        options = _options(specs[name], config, tables)
        swept = {key: own.get(key, options.get(key, value)) for key, value in point.items()}
        yield OpenCase(Configured(specs[name], options), settings, secrets.hidden_in_data(swept))


def _require_sweepable(sweep: Mapping[str, Any]) -> None:
    for side in ("height", "width") if "resolution" in sweep else ():
        if side in sweep:
            raise ConfigError(f"sweep.{side}: resolution is swept too; give one of them")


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
        raise _as_the_sweeps(error, config.sweep, swept) from None
    for height, width in config.run.further_sizes:
        if not spec.resizable:
            raise ConfigError(f"run.resolutions: {spec.name} is built for one resolution")
        if (height, width) == (options["height"], options["width"]):
            raise ConfigError(f"run.resolutions: {width}x{height} is the workload's own")
        checked_options(spec, options | {"height": height, "width": width}, "run.resolutions")
    return options


def _as_the_sweeps(error: ConfigError, sweep: Mapping[str, Any], swept: Point) -> ConfigError:
    """The same error, unless it is about a swept value."""
    message = str(error)
    if not (key := next((key for key in swept if key in message.partition("Choices")[0]), None)):
        return error
    if key in RunSettings.__annotations__ and "unknown key" in message:
        others = ", ".join(("resolution", *_OF_THE_RUN))
        return ConfigError(f"sweep.{key}: only the workload's options can be swept, and {others}")
    where = "sweep" if key in sweep else "sweep.resolution"
    return ConfigError(message.replace("workload", where, 1))

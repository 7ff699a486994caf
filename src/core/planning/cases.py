"""The workloads and shapes of a run: one case, or one for each point of `[sweep]`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

from ..config.settings import SWEEPABLE_SETTINGS, Config, RunSettings, parse_resolution
from ..config.spelling import as_registered
from ..config.validation import Option, options_in
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError, Key
from ..registry import Registry
from ..secrets import Secrets
from .availability import missing_requirements
from .configured import Configured, configure
from .plan import Case


@dataclass(frozen=True)
class OpenCase:
    """A case whose options are checked, before the device is known."""

    workload: Configured[WorkloadSpec]
    dtype: str | None
    matmul_precision: str
    swept: dict[str, Any]

    def on(self, device: str) -> Case:
        spec = self.workload.spec
        dtype = self.dtype or (spec.cuda_dtype if device == "cuda" else spec.cpu_dtype)
        return Case(self.workload, device, dtype, self.matmul_precision, self.swept)


def open_cases(config: Config, registry: Registry, default: str = "") -> Iterator[OpenCase]:
    """`default` is the workload to take if none is named."""
    specs: dict[str, WorkloadSpec] = {}
    run, secrets, shared = config.run, Secrets(), options_in(config.workload, ("workload",))
    for point in product(*config.axes):
        labels = {".".join(option.path): option.value for option in point}
        own = {key: labels[key] for key in SWEEPABLE_SETTINGS if key in labels}
        name = own.get("workload", run.workload) or default
        if name not in specs:
            table = "sweep" if "workload" in own else "run"
            specs[name] = _spec(name, registry, (table, "workload"))
            _require_sweepable(point, specs[name])
        swept = [each for option in point for each in _of_the_workload(option)]
        workload = configure(specs[name], shared + swept, ("workload",))
        _check_further_sizes(workload, run)
        # A label shows the value that ran, not its spelling.
        labels = {k: own.get(k, workload.options.get(k, v)) for k, v in labels.items()}
        yield OpenCase(
            workload,
            own.get("dtype", run.dtype),
            own.get("matmul_precision", run.matmul_precision),
            secrets.hidden_in_data(labels),
        )


def _spec(name: str, registry: Registry, key: Key) -> WorkloadSpec:
    try:
        spec = registry.workload(as_registered(name, registry.workloads))
    except ConfigError as error:
        raise ConfigError.at(key, str(error)) from None
    if missing := missing_requirements(spec.requires):
        raise ConfigError.at(key, f"{spec.name} {missing}")
    return spec


def _require_sweepable(point: Sequence[Option], spec: WorkloadSpec) -> None:
    allowed = {*SWEEPABLE_SETTINGS, *(field.name for field in fields(spec.options))}
    for key, (name, *_), _ in point:
        if name in RunSettings.__annotations__ and name not in allowed:
            others = ", ".join(("resolution", *SWEEPABLE_SETTINGS))
            raise ConfigError.at(key, f"only the workload's options can be swept, and {others}")


def _of_the_workload(swept: Option) -> list[Option]:
    if swept.path == ("resolution",):
        return _size(swept.key, *parse_resolution(swept.value, swept.key))
    return [] if swept.path[0] in SWEEPABLE_SETTINGS else [swept]


def _size(key: Key, height: int, width: int) -> list[Option]:
    return [Option(key, ("height",), height), Option(key, ("width",), width)]


def _check_further_sizes(workload: Configured[WorkloadSpec], run: RunSettings) -> None:
    spec, key = workload.spec, ("run", "resolutions")
    for height, width in run.further_sizes:
        if not spec.resizable:
            raise ConfigError.at(key, f"{spec.name} is built for one resolution")
        if (height, width) == (workload.options["height"], workload.options["width"]):
            raise ConfigError.at(key, f"{width}x{height} is the workload's own")
        configure(spec, [*workload.given, *_size(key, height, width)], key)

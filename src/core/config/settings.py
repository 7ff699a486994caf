"""The keys of `bench.toml`, checked. Options are checked later, against their plugin's spec."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..contract.backend import TargetChoice
from ..errors import ConfigError, Key, require_choice, require_positive, unknown
from ..secrets import HIDDEN
from .limits import MOST_RESOLUTIONS, require_counts_in_limits, require_small
from .spelling import as_registered, plain_setting, with_plain_keys
from .sweeps import Axis, axes_of, without
from .validation import Option, as_plain_data, merge, options_in, validate

DTYPES = ("float32", "bfloat16", "float16")
SWEEPABLE_SETTINGS = ("workload", "dtype", "matmul_precision")
_WORKLOAD_KEYS = (
    "height",
    "width",
    "frames",
    "steps",
    "batch",
    "prompt",
    "guidance",
    "seed",
    "weights",
)
_RESOLUTION = re.compile(r"([1-9]\d{0,8}) ?[xX×] ?([1-9]\d{0,8})")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The `[run]` table: what is the same for every backend."""

    workload: str | None = None
    backends: list[str] | None = None
    targets: TargetChoice | None = None
    device: str | None = None
    devices: list[int] | None = None
    executor: str = "local"
    ray_address: str | None = None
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
    prompts: str | None = None
    metrics: list[str] = field(default_factory=list)
    min_psnr: float | None = None
    min_ssim: float | None = None
    metric_limits: dict[str, float] = field(default_factory=dict)
    install: bool = True
    timeout: float = 3600
    budget: float | None = None
    out: str | None = None
    resume: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("matmul_precision", self.matmul_precision, ("highest", "high", "medium"))
        require_positive(
            self, "warmup_generations", "repeats", "max_tolerance", "timeout", "budget"
        )
        require_positive(self, "min_psnr", "min_ssim")
        for name, most in (("min_psnr", 100), ("min_ssim", 1)):
            if (getattr(self, name) or 0) > most:
                raise ValueError(f"{name} must be at most {most}, got {getattr(self, name)}")
        require_counts_in_limits(self)
        require_choice("executor", self.executor, ("local", "ray"))
        if self.resume and not self.out:
            raise ValueError("resume needs --out, the folder of the run to continue")
        for name in ("samples", "generations"):
            if (count := getattr(self, name)) is not None and count < 2:
                raise ValueError(f"{name} must be at least 2 to give an interval, got {count}")
        if self.device is not None and not re.fullmatch(r"cpu|cuda(:\d{1,9})?", self.device):
            raise ValueError(unknown("device", self.device, ("cpu", "cuda", "cuda:N")))
        self._check_devices()
        if len(self.resolutions) > MOST_RESOLUTIONS:
            raise ValueError(f"resolutions has more than the limit of {MOST_RESOLUTIONS}")
        for resolution in self.resolutions:
            _height_and_width(resolution)
        if self.backends == []:
            raise ValueError("backends is empty; name at least one, or leave it out")

    @property
    def quality_limits(self) -> dict[str, float]:
        named = {"psnr": self.min_psnr, "ssim": self.min_ssim}
        return self.metric_limits | {name: v for name, v in named.items() if v is not None}

    @property
    def further_sizes(self) -> list[tuple[int, int]]:
        """The `resolutions`, each as a height and a width."""
        return [_height_and_width(resolution) for resolution in self.resolutions]

    def _check_devices(self) -> None:
        devices, has_index = self.devices, ":" in (self.device or "")
        if self.executor == "ray" and (devices or has_index):
            raise ValueError("Ray chooses the GPUs; give no devices and no index")
        if devices is None:
            return
        if not devices or min(devices) < 0 or len(set(devices)) < len(devices):
            raise ValueError(f"devices must be different GPU indices, such as 0,1; got {devices}")
        if self.device == "cpu" or has_index:
            raise ValueError(f"devices lists GPUs, and device is {self.device}; give one of them")


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A `[backends.NAME]` table: options for a registered backend, or a new name for one."""

    use: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    packages: list[str] = field(default_factory=list)
    sweep: dict[str, Any] = field(default_factory=dict)
    repeats: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "repeats")
        require_counts_in_limits(self)
        for name, value in self.env.items():
            if value == HIDDEN:
                raise ValueError("a run stores no value of env; give it here, or with --set")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name!r} cannot be set as an environment variable")
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise ValueError("CUDA_VISIBLE_DEVICES would move a row off its GPU; use --device")


@dataclass(frozen=True, kw_only=True)
class TunedOn:
    """A recipe's `[tuned_on]` table. `optimize` holds a pipeline to it, and a run ignores it."""

    model: str | None = None
    """The class of the denoiser."""
    sizes: dict[str, int | list[int]] = field(default_factory=dict)
    steps: int | None = None
    """Those that really ran, for a stack that skips work."""
    scheduler: str | None = None

    def __post_init__(self) -> None:
        require_positive(self, "steps")


@dataclass(frozen=True)
class Config:
    run: RunSettings
    workload: Mapping[str, Any]
    backends: Mapping[str, Variant]
    sweep: Mapping[str, Any]
    """As it was written, to be stored."""
    axes: list[Axis]
    tuned_on: TunedOn = field(default_factory=TunedOn)


def parse_config(*layers: Mapping[str, Any]) -> Config:
    """Later layers of tables override earlier ones."""
    tables: dict[str, Any] = {}
    for layer in layers:
        require_small(layer)
        layer = with_plain_keys(layer)
        _require_tables(layer)
        layer = _with_earlier_spelling(layer, tables.get("backends", {}))
        tables = merge(_without_sweeps_over(layer, tables), layer)
    run = {key: plain_setting(key, value) for key, value in tables.get("run", {}).items()}
    if key := next((key for key in run if key in _WORKLOAD_KEYS), None):
        hint = "That key belongs in [workload], which the library calls workload_options."
        raise ConfigError.at(("run", key), f"unknown key {key!r}. {hint}")
    sweep = as_plain_data(tables.get("sweep", {}))
    for side in ("height", "width"):
        if side in sweep and "resolution" in sweep:
            raise ConfigError.at(("sweep", side), "resolution is swept too; give one of them")
    return Config(
        run=validate(RunSettings, options_in(run, ("run",)), ("run",)),
        workload=as_plain_data(tables.get("workload", {})),
        backends={
            name: _variant(table, ("backends", name))
            for name, table in tables.get("backends", {}).items()
        },
        sweep=sweep,
        axes=[list(map(_plain_swept, axis)) for axis in axes_of(sweep, ("sweep",))],
        tuned_on=validate(
            TunedOn, options_in(tables.get("tuned_on", {}), ("tuned_on",)), ("tuned_on",)
        ),
    )


def parse_resolution(text: object, key: Key) -> tuple[int, int]:
    """A height and a width."""
    try:
        return _height_and_width(text)
    except ValueError as error:
        raise ConfigError.at(key, str(error)) from None


def _height_and_width(text: object) -> tuple[int, int]:
    if not (match := _RESOLUTION.fullmatch(str(text).strip())):
        raise ValueError(f"expected WIDTHxHEIGHT, such as 1024x768; got {text!r}")
    return int(match[2]), int(match[1])


def _require_tables(layer: Mapping[str, Any]) -> None:
    known = ("run", "workload", "backends", "sweep")
    for name, table in layer.items():
        if name not in (*known, "tuned_on"):  # only tune writes that one
            hint = " That key belongs in [run]." if name in RunSettings.__annotations__ else ""
            raise ConfigError(unknown("table", name, known) + hint, key=(name,))
        if not isinstance(table, Mapping):
            hint = (
                f" To choose the {name}, set run.{name}."
                if name in ("workload", "backends")
                else ""
            )
            raise ConfigError.at((name,), f"expected a table, got {table!r}.{hint}")


def _plain_swept(option: Option) -> Option:
    """Checks the values that are not a workload's, and gives them their plain spelling."""
    key, (name, *_), value = option
    if name in SWEEPABLE_SETTINGS:
        option = option._replace(value=plain_setting(name, value))
        validate(RunSettings, [option], key)
    elif option.path == ("resolution",):
        height, width = parse_resolution(value, key)
        option = option._replace(value=f"{width}x{height}")
    return option


def _variant(table: Any, where: Key) -> Variant:
    if isinstance(table, Mapping) and isinstance(env := table.get("env"), Mapping):
        for name, value in env.items():
            # TOML forgets how a boolean or a fraction was spelt, and programs care.
            if type(value) not in (str, int):
                problem = f"put the value in quotes, got {value!r}"
                raise ConfigError.at((*where, "env", str(name)), problem)
        table = {**table, "env": {name: str(value) for name, value in env.items()}}
    return validate(Variant, options_in(table, where), where)


def _with_earlier_spelling(layer: Mapping[str, Any], earlier: Iterable[str]) -> Mapping[str, Any]:
    """`--set backends.inductor...` overrides the file's `[backends.Inductor]`."""
    variants: dict[str, Any] = {}
    for name, table in layer.get("backends", {}).items():
        variants = merge(variants, {as_registered(name, earlier): table})
    return {**layer, "backends": variants}


def _without_sweeps_over(layer: Mapping[str, Any], tables: dict[str, Any]) -> dict[str, Any]:
    """`--batch 2` overrides the file's sweep of the batch, as it overrides a single value."""
    pinned = {**layer.get("run", {}), **layer.get("workload", {})}
    if "resolution" in tables.get("sweep", {}) and (sides := pinned.keys() & {"height", "width"}):
        if len(sides) == 1:
            raise ConfigError(
                "the sweep sets the resolution; give both height and width, or neither",
                key=("sweep", "resolution"),
            )
        pinned["resolution"] = None
    variants = dict(tables.get("backends", {}))
    for name, later in layer.get("backends", {}).items():
        if isinstance(earlier := variants.get(name), Mapping) and isinstance(later, Mapping):
            sweep = without(earlier.get("sweep", {}), later.get("options"))
            variants[name] = {**earlier, "sweep": sweep}
    return tables | {"backends": variants, "sweep": without(tables.get("sweep", {}), pinned)}

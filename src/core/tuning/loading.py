"""Read `recipe.toml` for `optimize`, and refuse a model or a schedule that it was not tuned on."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..config.settings import Config, parse_config
from ..config.sources import naming_lines, read_file
from ..config.spelling import as_registered
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError, Unsupported
from ..models.callers import Steps
from ..models.outline import Sizes, find_mismatch, sizes_in
from ..planning.backends import Definition, Definitions
from ..planning.plan import BackendConfig
from ..planning.stacks import Stack
from ..registry import Registry
from ..secrets import Secrets

_SHORTEN_A_SCHEDULE = {"strength", "denoising_start", "denoising_end"}


@dataclass(frozen=True, kw_only=True)
class TunedRecipe:
    file: Path
    stack: Stack
    dtype: str | None
    model: str | None
    """The class of its denoiser, if that is known."""
    sizes: Sizes
    steps: int | None
    """None if they were left to the pipeline."""
    scheduler: str | None
    may_have_run_fewer: bool
    """Whether only the steps that were asked for are known, which a `strength` may have cut."""

    def require_model(self, name: str, module: Any) -> None:
        if self.model and (mismatch := find_mismatch(module, self.model, self.sizes)):
            raise Unsupported(
                f"{self.file} was tuned on another architecture, a {self.model}: this {name} "
                f"{mismatch}. Run `bench-backends tune` on this model, {self._by_name}"
            )

    def require_steps(self, default: int | None, steps: Steps) -> None:
        """`default` is the pipeline's own number."""
        tuned = self.steps or default
        is_as_asked = self.may_have_run_fewer and tuned == steps.scheduled
        if tuned and tuned != steps.run and not is_as_asked:
            share = f" of {steps.scheduled}" if steps.run < steps.scheduled else ""
            raise Unsupported(
                f"{self.file} skips work, and was tuned at {tuned} steps; this generation runs "
                f"{steps.run}{share}. Run {tuned} steps, or run `bench-backends tune` with this "
                f"call's steps, {self._by_name}"
            )
        if self.scheduler not in (None, steps.scheduler):
            raise Unsupported(
                f"{self.file} skips work, and was tuned with {self.scheduler}; this generation has "
                f"{steps.scheduler}. Run `bench-backends tune` with that, {self._by_name}"
            )

    @property
    def _by_name(self) -> str:
        fitted = {name for spec in self.stack.specs for name in spec.calibrated}
        general = {k: value for k, value in self.stack.arguments.items() if k not in fitted}
        options = Secrets().hidden_in_data(general).items()
        arguments = [repr(self.stack.name), *(f"{name}={value!r}" for name, value in options)]
        return f"or apply the stack unjudged with optimize(pipe, {', '.join(arguments)})"


def load_recipe(file: Path, registry: Registry) -> TunedRecipe:
    """Where the file has no `[tuned_on]`, its workload says as much as it can."""
    tables = read_file(file)
    with naming_lines([tables]):
        config = parse_config(tables)
        backend = _only_backend(file, config, Definitions(config, registry))
    _check_environment(file, backend)
    spec, tuned_on = _workload(config, registry), config.tuned_on
    options = {**spec.defaults, **config.workload, **spec.fixed} if spec else config.workload
    model, sizes = tuned_on.model, tuned_on.sizes
    if not model and spec and spec.denoiser_config:
        denoiser = resolve_name(spec.denoiser_config)(options)
        model, sizes = denoiser.get("_class_name"), sizes_in(denoiser)
    call = options["call"] if isinstance(options.get("call"), Mapping) else {}
    runs_all = spec and spec.name in registry.workloads and not _SHORTEN_A_SCHEDULE & call.keys()
    return TunedRecipe(
        file=file,
        stack=backend.stack,
        dtype=config.run.dtype,
        model=model,
        sizes=sizes,
        steps=tuned_on.steps or _steps_asked_for(file, options.get("steps"), call),
        scheduler=tuned_on.scheduler,
        may_have_run_fewer=not (tuned_on.steps or runs_all),
    )


def _only_backend(file: Path, config: Config, definitions: Definitions) -> BackendConfig:
    names = config.run.backends or []
    eager, *others = definitions.listed(names)
    rows = [row for definition in others for row in definition.rows]
    if len(rows) > 1 or not names:
        raise ConfigError(f"{file} is no recipe: it has {len(rows)} backends, and needs one")
    backend = rows[0] if rows else eager.unswept
    used = {key for name in names for key in _keys_of(definitions.resolve(name))}
    unused = [each.key for each in definitions.of_tables if each.key not in used]
    if config.sweep:
        unused.append(("sweep",))
    if unused:
        problem = f"nothing uses this table, as the recipe applies only {backend.name}; remove it"
        raise ConfigError.at(unused[0], problem)
    return backend


def _keys_of(definition: Definition) -> list[tuple[str, ...]]:
    return [definition.key, *(key for piece in definition.pieces for key in _keys_of(piece))]


def _check_environment(file: Path, backend: BackendConfig) -> None:
    variant = backend.variant
    if variant.env:
        raise ConfigError(
            f"{file} sets {', '.join(variant.env)}, which optimize cannot do in time; "
            "set that before Python starts, and remove env from the file"
        )
    python = [f"python {variant.python}"] if variant.python else []
    if measured_with := python + Secrets().hidden_in_data(list(backend.packages)):
        warnings.warn(
            f"{file} was measured with {', '.join(measured_with)}, and optimize uses what this "
            "process has; once that is the same, remove python and packages from the file",
            stacklevel=5,
        )


def _workload(config: Config, registry: Registry) -> WorkloadSpec | None:
    """None also if its plugin or its folder is not on the machine that the recipe is used on."""
    if not (name := config.run.workload):
        return None
    try:
        return registry.workload(as_registered(name, registry.workloads))
    except ConfigError:
        return None


def _steps_asked_for(file: Path, steps: Any, call: Mapping[str, Any]) -> int | None:
    for name in ("sigmas", "timesteps"):
        if isinstance(call.get(name), list):
            return len(call[name])
    if steps is not None and not str(steps).isdecimal():
        raise ConfigError(f"{file}: workload.steps must be a whole number, got {steps!r}")
    return None if steps is None else int(steps)

"""Turn a configuration into a plan. Every mistake in it is found here, before anything runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..config.limits import MOST_WORKERS
from ..config.settings import Config, Variant
from ..config.sweeps import MOST_CELLS, grid_size
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError
from ..progress import OnProgress, Progress
from ..protocol import Gpu
from ..registry import Registry
from .backends import make_backends, row_name, with_row_names
from .cases import OpenCase, open_cases
from .checking import check_in_other_environments, check_in_this_environment
from .plan import BackendConfig, Cell, Plan
from .provision import provision

_GIB = 2**30


class Planner:
    """Creating it finds the mistakes that show without torch, and without waiting for it."""

    def __init__(self, config: Config, registry: Registry, on_progress: OnProgress) -> None:
        config = replace(config, backends=with_row_names(config.backends, registry))
        self._config, self._registry, self._on_progress = config, registry, on_progress
        self._named = [
            row_name(name, config.backends, registry) for name in config.run.backends or ()
        ]
        self._require_few_enough(self._named)
        self._backends = {
            name: make_backends(name, config, registry)
            for name in dict.fromkeys([*config.backends, *self._named])
        }
        is_named = config.run.workload or "workload" in config.sweep
        self._open_cases = list(open_cases(config, registry)) if is_named else []

    def plan(self, gpu: Gpu | None) -> Plan:
        """Also builds the environments that the plan needs, once all else is known to be right."""
        run, device = self._config.run, "cuda" if gpu else "cpu"
        cases = [case.on(device) for case in self._open_cases or self._default_cases(gpu)]
        workloads = dict.fromkeys(case.workload.spec.name for case in cases)
        names = {workload: self._backends_for(workload, device) for workload in workloads}
        everyone = list(dict.fromkeys(name for each in names.values() for name in each))
        self._require_few_enough(everyone)
        for name, variant in self._config.backends.items():
            if variant.sweep and not any(
                name in (each, *self._pieces_of(each)) for each in everyone
            ):
                message = f"The sweep of {name} is left out: it is not among the backends."
                self._on_progress(Progress(message=message))
        backends = {name: self._fit_backends(name, device) for name in everyone}

        check_in_this_environment(cases, [c for each in backends.values() for c in each])
        backends = {name: self._provisioned(each) for name, each in backends.items()}
        check_in_other_environments([c for each in backends.values() for c in each])
        cells = [
            Cell(case, backend)
            for case in cases
            for name in names[case.workload.spec.name]
            for backend in backends[name]
        ]
        _require_distinct(cells)
        return Plan(self._config, cells, run.device or device)

    def _pieces_of(self, name: str) -> list[str]:
        pieces = (self._config.backends.get(name, Variant()).use or name).split("+")
        return pieces if len(pieces) > 1 else []

    def _default_cases(self, gpu: Gpu | None) -> Iterable[OpenCase]:
        spec, why = default_workload(self._registry.workloads.values(), gpu)
        cases = list(open_cases(self._config, self._registry, spec.name))
        self._on_progress(Progress(message=f"No workload was named, so {spec.name} runs: {why}."))
        return cases

    def _backends_for(self, workload: str, device: str) -> list[str]:
        names = self._named or self._default_backends(workload, device)
        return list(dict.fromkeys([self._registry.baseline().name, *names]))

    def _default_backends(self, workload: str, device: str) -> list[str]:
        names = []
        for spec in self._registry.backends.values():
            if spec.default(workload, device) if callable(spec.default) else spec.default:
                if obstacle := spec.obstacle and spec.obstacle(device):
                    self._on_progress(Progress(message=f"{spec.name} is left out: it {obstacle}."))
                else:
                    names.append(spec.name)
        return names

    def _fit_backends(self, name: str, device: str) -> list[BackendConfig]:
        made = self._backends.get(name) or make_backends(name, self._config, self._registry)
        stack, variant, reason = made[0].stack, made[0].variant, None
        if device not in stack.devices:
            reason = f"runs only on {' or '.join(stack.devices)}, not on {device}"
        # A variant's own variables or packages, or another machine, may have what is lacking here.
        elif self._config.run.executor == "local" and not (
            variant.env or variant.python or variant.packages
        ):
            # Every worker times eager too, and so needs what that needs.
            specs = stack.specs + ([] if stack.environment else [self._registry.baseline()])
            reason = next(filter(None, (s.obstacle(device) for s in specs if s.obstacle)), None)
        return [replace(backend, unavailable=reason) for backend in made]

    def _provisioned(self, backends: list[BackendConfig]) -> list[BackendConfig]:
        """They differ only in their options, and so share an environment."""
        run, first = self._config.run, backends[0]
        if not first.unavailable:
            first = provision(
                first, self._registry, self._on_progress, install=run.install, dry_run=run.dry_run
            )
        return [replace(first, stack=c.stack, swept=c.swept) for c in backends]

    def _require_few_enough(self, names: Sequence[str]) -> None:
        config = self._config
        variants = {name: Variant() for name in names} | dict(config.backends)
        sizes = {n: grid_size(v.sweep, f"backends.{n}.sweep") for n, v in variants.items()}
        for_each_case = sum(sizes.get(n, 1) for n in {self._registry.baseline().name, *names})
        cells = max([grid_size(config.sweep, "sweep") * for_each_case, *sizes.values()])
        if cells > MOST_CELLS:
            raise ConfigError(f"this sweep has {cells:,} cells, and the limit is {MOST_CELLS:,}")
        workers = grid_size(config.sweep, "sweep") * sum(
            sizes.get(n, 1) * (variants.get(n, Variant()).repeats or config.run.repeats)
            for n in {self._registry.baseline().name, *names}
        )
        if workers > MOST_WORKERS:
            raise ConfigError(
                f"this run has {workers:,} workers, and the limit is {MOST_WORKERS:,}"
            )


def default_workload(specs: Iterable[WorkloadSpec], gpu: Gpu | None) -> tuple[WorkloadSpec, str]:
    """The preferred workload that fits, and the reason for it."""
    candidates = [spec for spec in specs if spec.default_priority is not None]
    candidates.sort(key=lambda spec: spec.default_priority or 0, reverse=True)
    free_gib = gpu.free_bytes / _GIB if gpu else 0
    found = f"{gpu.name} has {free_gib:.0f} GiB free" if gpu else "this run has no GPU"
    for spec in candidates:
        if spec.gpu_memory_gib <= free_gib:
            first = candidates[0]
            need = f"needs {first.gpu_memory_gib:g} GiB of GPU memory"
            return spec, f"{'it' if spec is first else first.name} {need}, and {found}"
    raise ConfigError("no default workload fits this machine; name one with --workload")


def _require_distinct(cells: Sequence[Cell]) -> None:
    seen: set[str] = set()
    for cell in cells:
        if cell.id in seen:
            raise ConfigError(f"sweep: two of its values come to the same cell, {cell.label}")
        seen.add(cell.id)

"""Turn a configuration into a plan. Every mistake in it is found here, before anything runs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..config.limits import MOST_WORKERS, require_few_cells
from ..config.settings import Config
from ..config.sweeps import grid_size
from ..contract.specs import WorkloadSpec
from ..errors import ConfigError
from ..progress import OnProgress, Progress
from ..protocol import Gpu
from ..registry import Registry
from .availability import missing_requirements, obstacle_of
from .backends import Definition, Definitions
from .cases import OpenCase, open_cases
from .checking import check_in_other_environments, check_in_this_environment
from .plan import BackendConfig, Cell, Plan
from .provision import provision
from .quality import quality_request

_GIB = 2**30


class Planner:
    """Creating it finds the mistakes that show without torch, and without waiting for it."""

    def __init__(self, config: Config, registry: Registry, on_progress: OnProgress) -> None:
        self._config, self._registry, self._on_progress = config, registry, on_progress
        self._definitions = Definitions(config, registry)
        self._quality = quality_request(config.run, registry)
        self._listed = self._definitions.listed(config.run.backends or ())
        self._require_few_enough(self._listed)
        # A mistake counts even in a table that this run does not use.
        self._rows = {each.name: each.rows for each in self._definitions.of_tables + self._listed}
        is_named = config.run.workload or "workload" in config.sweep
        self._open_cases = list(open_cases(config, registry)) if is_named else []

    def plan(self, gpu: Gpu | None) -> Plan:
        """Also builds the environments that the plan needs, once all else is known to be right."""
        run, device = self._config.run, "cuda" if gpu else "cpu"
        cases = [case.on(device) for case in self._open_cases or self._default_cases(gpu)]
        chosen = {
            workload: self._listed if run.backends else self._default_backends(workload, device)
            for workload in dict.fromkeys(case.workload.spec.name for case in cases)
        }
        everyone = {each.name: each for definitions in chosen.values() for each in definitions}
        if not run.backends:
            self._require_few_enough(list(everyone.values()))
        tables = {k: v for each in everyone.values() for k, v in each.stored_tables().items()}
        for each in self._definitions.of_tables:
            if each.table.sweep and each.name not in tables:
                self._say(f"The sweep of {each.name} is left out: it is not among the backends.")

        rows = {
            name: self._on_device(self._rows.get(name) or each.rows, device)
            for name, each in everyone.items()
        }
        check_in_this_environment(cases, [row for each in rows.values() for row in each])
        rows = {name: self._provisioned(each) for name, each in rows.items()}
        check_in_other_environments([row for each in rows.values() for row in each])
        cells = [
            Cell(case, backend.for_case(case))
            for case in cases
            for definition in chosen[case.workload.spec.name]
            for backend in rows[definition.name]
        ]
        _require_distinct(cells)
        return Plan(self._config, cells, run.device or device, tables, self._quality)

    def _default_cases(self, gpu: Gpu | None) -> Iterable[OpenCase]:
        spec, why = default_workload(self._registry.workloads.values(), gpu)
        cases = list(open_cases(self._config, self._registry, spec.name))
        self._say(f"No workload was named, so {spec.name} runs: {why}.")
        return cases

    def _default_backends(self, workload: str, device: str) -> list[Definition]:
        names = []
        for spec in self._registry.backends.values():
            if spec.default(workload, device) if callable(spec.default) else spec.default:
                if obstacle := obstacle_of(spec, device):
                    self._say(f"{spec.name} is left out: it {obstacle}.")
                else:
                    names.append(spec.name)
        return self._definitions.listed(names)

    def _on_device(self, rows: list[BackendConfig], device: str) -> list[BackendConfig]:
        stack, variant, reason = rows[0].stack, rows[0].variant, None
        if device not in stack.devices:
            reason = f"runs only on {' or '.join(stack.devices)}, not on {device}"
        # A variant's own variables or packages, or another machine, may have what is lacking here.
        elif self._config.run.executor == "local" and not (
            variant.env or variant.python or variant.packages
        ):
            # Every worker times eager too, and so needs what that needs.
            specs = stack.specs + ([] if stack.environment else [self._registry.baseline()])
            reason = next(filter(None, (s.obstacle(device) for s in specs if s.obstacle)), None)
            if not (reason or stack.environment):
                reason = missing_requirements(stack.requires)
        return [replace(row, unavailable=reason) for row in rows]

    def _provisioned(self, rows: list[BackendConfig]) -> list[BackendConfig]:
        """They differ only in their options, and so share an environment."""
        run, first = self._config.run, rows[0]
        if not first.unavailable:
            first = provision(
                first, self._registry, self._on_progress, install=run.install, dry_run=run.dry_run
            )
        return [replace(first, stack=row.stack, swept=row.swept) for row in rows]

    def _require_few_enough(self, definitions: Sequence[Definition]) -> None:
        cases, repeats = grid_size(self._config.axes), self._config.run.repeats
        require_few_cells(cases * sum(each.size for each in definitions))
        workers = cases * sum(each.size * each.unswept.repeats(repeats) for each in definitions)
        if workers > MOST_WORKERS:
            raise ConfigError(
                f"this run has {workers:,} workers, and the limit is {MOST_WORKERS:,}"
            )

    def _say(self, message: str) -> None:
        self._on_progress(Progress(message=message))


def default_workload(specs: Iterable[WorkloadSpec], gpu: Gpu | None) -> tuple[WorkloadSpec, str]:
    """The preferred workload that fits, and the reason for it."""
    candidates = [spec for spec in specs if spec.default_priority is not None]
    candidates = [spec for spec in candidates if not missing_requirements(spec.requires)]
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
            raise ConfigError.at(
                ("sweep",), f"two of its values come to the same cell, {cell.label}"
            )
        seen.add(cell.id)

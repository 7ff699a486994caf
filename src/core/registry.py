"""Find the backends, workloads and report formats that installed plugins offer."""

from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

import pluggy

from .config.spelling import as_registered
from .contract import hooks
from .contract.specs import BackendSpec, FamilySpec, MetricSpec, ReportSpec, Spec, WorkloadSpec
from .errors import BenchError, ConfigError, summarise, unknown
from .results.model import Run

DISTRIBUTION = "bench-backends"

S = TypeVar("S", bound=Spec)


class Catalogue(dict[str, S], Generic[S]):
    """The specs of one kind by name, and the distribution that each came from."""

    def __init__(self, kind: str, spec_type: type[S]) -> None:
        self.kind = kind
        self.origins: dict[str, str] = {}
        self._spec_type = spec_type

    def add(self, spec: S, origin: str) -> None:
        if not isinstance(spec, self._spec_type):
            raise BenchError(f"it registered {spec!r}, which is no {self._spec_type.__name__}")
        if isinstance(spec, FamilySpec) and self.origins.get(spec.name) == DISTRIBUTION:
            del self[spec.name]  # a plugin's may be older than ours, and replaces it
        if spec.name in self:
            raise BenchError(
                f"the {self.kind} name {spec.name!r} is taken by {self.origins[spec.name]}"
            )
        self[spec.name] = spec
        self.origins[spec.name] = origin

    def __missing__(self, name: str) -> S:
        raise ConfigError(unknown(self.kind, name, self))


class Registry:
    """Everything installed. A broken plugin is noted in `problems`, and breaks nothing else."""

    def __init__(self, points: Iterable[EntryPoint] | None = None) -> None:
        self.backends = Catalogue("backend", BackendSpec)
        self.workloads = Catalogue("workload", WorkloadSpec)
        self.reports = Catalogue("report format", ReportSpec)
        self.metrics = Catalogue("metric", MetricSpec)
        self.families = Catalogue("model family", FamilySpec)
        self.problems: list[str] = []
        self._plugins: list[tuple[str, pluggy.PluginManager]] = []
        found = entry_points(group=hooks.PROJECT) if points is None else points
        # Built-ins go first, so that a stranger cannot take their names.
        named = [(_origin(point), point) for point in found]
        for origin, point in sorted(named, key=lambda p: (p[0] != DISTRIBUTION, p[0], p[1].name)):
            try:
                self._load(point, origin)
            except (Exception, SystemExit) as error:
                self.problems.append(f"{origin}: {summarise(error)}")

    def _load(self, point: EntryPoint, origin: str) -> None:
        # One manager for each plugin keeps a fault, and the blame for it, with that plugin.
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(point.load(), name=point.name)
        manager.check_pending()
        self._plugins.append((origin, manager))
        offers: list[tuple[Catalogue[Any], pluggy.HookCaller]] = [
            (self.backends, manager.hook.bench_register_backends),
            (self.workloads, manager.hook.bench_register_workloads),
            (self.reports, manager.hook.bench_register_reports),
            (self.metrics, manager.hook.bench_register_metrics),
            (self.families, manager.hook.bench_register_families),
        ]
        for catalogue, hook in offers:
            for spec in (spec for specs in hook() for spec in specs):
                try:
                    catalogue.add(spec, origin)
                except BenchError as error:
                    self.problems.append(f"{origin}: {error}")

    def workload(self, name: str) -> WorkloadSpec:
        """A registered workload, or one that a plugin makes out of the name."""
        return self._find(self.workloads, name) or self.workloads[name]

    def backend(self, name: str) -> BackendSpec | None:
        """In any letter case. Also one that a plugin makes from its name, as `dynamo:eager`."""
        spellings = (as_registered(name, self.backends), name.lower())
        return next(filter(None, (self._find(self.backends, each) for each in spellings)), None)

    def _find(self, catalogue: Catalogue[S], name: str) -> S | None:
        if name in catalogue:
            return catalogue[name]
        for origin, plugin in self._plugins:
            try:
                spec: S | None = getattr(plugin.hook, f"bench_resolve_{catalogue.kind}")(name=name)
                if spec:
                    catalogue.origins.setdefault(spec.name, origin)
                    return spec
            except Exception as error:
                if (problem := f"{origin}: {summarise(error)}") not in self.problems:
                    self.problems.append(problem)
        return None

    def render(self, format_name: str, run: Run) -> str:
        return str(resolve_name(self.reports[format_name].factory)(run))

    def baseline(self) -> BackendSpec:
        for spec in self.backends.values():
            if spec.baseline:
                return spec
        raise BenchError(f"the built-in plugins were not found; install {DISTRIBUTION} with pip")


def _origin(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.name

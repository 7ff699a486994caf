"""The hooks that a plugin may implement. They fire in the parent, which never imports torch."""

from collections.abc import Iterable

import pluggy

from .specs import BackendSpec, FamilySpec, MetricSpec, ReportSpec, WorkloadSpec

PROJECT = "bench_backends"

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def bench_register_backends() -> Iterable[BackendSpec]:
    """Fires once, when the plugin is loaded."""
    raise NotImplementedError


@_hookspec
def bench_register_workloads() -> Iterable[WorkloadSpec]:
    """Fires once, when the plugin is loaded."""
    raise NotImplementedError


@_hookspec
def bench_register_reports() -> Iterable[ReportSpec]:
    """Fires once, when the plugin is loaded."""
    raise NotImplementedError


@_hookspec
def bench_register_metrics() -> Iterable[MetricSpec]:
    """Fires once, when the plugin is loaded."""
    raise NotImplementedError


@_hookspec
def bench_register_families() -> Iterable[FamilySpec]:
    """Fires once, when the plugin is loaded, and again in a process that fuses a model."""
    raise NotImplementedError


@_hookspec(firstresult=True)
def bench_resolve_backend(name: str) -> BackendSpec | None:
    """Fires for a backend name that nobody registered, such as one with a prefix."""


@_hookspec(firstresult=True)
def bench_resolve_workload(name: str) -> WorkloadSpec | None:
    """Fires for a workload name that nobody registered, such as a folder."""

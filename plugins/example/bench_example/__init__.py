"""Every command loads this module, so it imports no torch."""

from dataclasses import dataclass

from bench_backends import BackendOptions, BackendSpec, WorkloadOptions, WorkloadSpec, hookimpl


@dataclass(frozen=True, kw_only=True)
class ExportOptions(BackendOptions):
    strict: bool = False


@dataclass(frozen=True, kw_only=True)
class BlurOptions(WorkloadOptions):
    steps: int = 4

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError("steps must be at least 1")


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="export",
            factory="bench_example.backend:Export",
            description="the graph from torch.export, with no compiler behind it",
            options=ExportOptions,
        ),
        BackendSpec(
            name="rounded",
            factory="bench_example.stage:Rounded",
            description="weights rounded to fp8",
            kind="weights",
            tolerance=0.1,
        ),
    ]


@hookimpl
def bench_register_workloads() -> list[WorkloadSpec]:
    return [
        WorkloadSpec(
            name="blur",
            factory="bench_example.workload:Blur",
            description="a small convolutional network, applied in a loop",
            options=BlurOptions,
        )
    ]

"""A plugin of backends with planted faults, and small workloads that start quickly."""

from dataclasses import dataclass

from bench_backends import BackendOptions, BackendSpec, MetricSpec, WorkloadSpec, hookimpl

BACKENDS = [
    "Honest",
    "Slow",
    "SlowToStart",
    "Wrong",
    "WrongLater",
    "Memorises",
    "NotFinite",
    "NotFiniteOnce",
    "BreaksTheEncoder",
    "Raises",
    "Exits",
    "Crashes",
    "OutOfMemory",
    "Killed",
    "Hangs",
    "Refuses",
    "Recompiles",
    "ChangesPrecision",
    "ReplacesModules",
    "ReusesItsOutput",
    "SideStream",
    "EachLayer",
    "EachLayerAtOnce",
    "OneShape",
    "WrongElsewhere",
    "Tattles",
    "Counted",
    "FillsTheDisk",
    "Saves",
    "Copies",
    "CopiesBlocks",
    "Boasts",
    "Traces",
    "SharesItsOutput",
    "PatchesTorch",
    "Drifts",
    "FailsHalfWay",
]


@dataclass(frozen=True, kw_only=True)
class Hurry(BackendOptions):
    gain: float = 1
    noise: float = 0
    unseen_factor: float = 1


def hurrying(name, kind, gain, noise=0, strengths=(), **defaults):
    return BackendSpec(
        name,
        "planted_bench.tuning:Hurries",
        kind=kind,
        options=Hurry,
        defaults={"gain": gain, "noise": noise, **defaults},
        tolerance=0.5 if noise else None,
        compile_cost=1,
        strengths=[{"gain": gain, "noise": noise} for gain, noise in strengths],
    )


SKIPPING = ((1.2, 0.005), (1.5, 0.01), (2, 0.02), (2.5, 0.028), (4, 0.06), (6, 0.1), (9, 0.2))
HURRYING = [
    hurrying("brisk", "compiler", 1.3),
    hurrying("swift", "compiler", 2),
    hurrying("tardy", "compiler", 0.7),
    hurrying("fine", "weights", 1.6, 0.02),
    hurrying("coarse", "weights", 3, 0.05),
    hurrying("overfitted", "weights", 3, 0.01, unseen_factor=5),
    hurrying("skipping", "cache", *SKIPPING[0], SKIPPING),
]


@hookimpl
def bench_register_backends():
    factory = "planted_bench.backends:{}".format
    return [
        *(BackendSpec(name=name.lower(), factory=factory(name)) for name in BACKENDS),
        BackendSpec(name="lossy", factory=factory("Wrong"), tolerance=0.2),
        BackendSpec(name="meddles", factory="planted_bench.meddler:Meddles"),
        BackendSpec(name="unimportable", factory="planted_bench.absent:Backend"),
        BackendSpec(name="idle-cache", factory=factory("Honest"), kind="cache"),
        BackendSpec(name="noisy-cache", factory=factory("Wrong"), kind="cache", tolerance=0.2),
        *(
            BackendSpec(name=name.lower(), factory=factory(name), kind="attention", skips_work=True)
            for name in ("Thins", "ThinsUnsaid")
        ),
        BackendSpec(name="thins-as-if-lossless", factory=factory("Thins"), kind="attention"),
        BackendSpec(name="needy", factory=factory("Honest"), requires=("no_such_module",)),
        *HURRYING,
    ]


@hookimpl
def bench_register_workloads():
    return [
        WorkloadSpec(name=name.lower(), factory=f"planted_bench.workloads:{name}")
        for name in ("Toy", "Linear", "Zero")
    ] + [WorkloadSpec(name="painter", factory="planted_bench.tuning:Painter")]


@hookimpl
def bench_register_metrics():
    return [MetricSpec("gap", "planted_bench.tuning:largest_gap", higher_is_better=False)]

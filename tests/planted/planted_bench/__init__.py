"""A plugin of backends with planted faults, and small workloads that start quickly."""

from bench_backends import BackendSpec, WorkloadSpec, hookimpl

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
        BackendSpec(name="needy", factory=factory("Honest"), requires=("no_such_module",)),
    ]


@hookimpl
def bench_register_workloads():
    return [
        WorkloadSpec(name=name.lower(), factory=f"planted_bench.workloads:{name}")
        for name in ("Toy", "Linear", "Zero")
    ]

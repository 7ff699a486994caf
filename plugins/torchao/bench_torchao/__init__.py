"""torchao's quantisation, as a stage."""

from dataclasses import dataclass, field
from typing import Literal

from bench_backends import BackendOptions, BackendSpec, StackSpec, hookimpl

# In full-size FLUX with random weights, fp8 linears move a step by about 0.06 and a skipped block
# by about 0.12. The limit lies between.
TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class TorchaoOptions(BackendOptions):
    scheme: Literal["fp8", "int8"]
    skip: list[str] = field(default_factory=list)


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    specs = []
    for scheme, devices in (("fp8", ("cuda",)), ("int8", ("cpu", "cuda"))):
        stage = BackendSpec(
            name=f"torchao-{scheme}-linear",
            factory="bench_torchao.backend:Torchao",
            description=f"{scheme} weights and activations by torchao",
            kind="weights",
            options=TorchaoOptions,
            fixed={"scheme": scheme},
            requires=("torchao",),
            devices=devices,
            tolerance=TOLERANCE,
            compile_cost=5,
        )
        stages = (stage.name, "inductor-regional")
        specs += [
            stage,
            StackSpec(f"torchao-{scheme}", description="+".join(stages), stages=stages),
        ]
    return specs

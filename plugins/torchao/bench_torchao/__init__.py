"""torchao's quantisation under `torch.compile`."""

from dataclasses import dataclass
from typing import Literal

from bench_backends import BackendOptions, BackendSpec, hookimpl

# In full-size FLUX with random weights, fp8 linears move a step by about 0.06 and a skipped block
# by about 0.12. The limit lies between.
TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class TorchaoOptions(BackendOptions):
    scheme: Literal["fp8", "int8"]
    regional: bool = True
    mode: Literal["default", "max-autotune-no-cudagraphs"] = "default"


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name=f"torchao-{scheme}",
            factory="bench_torchao.backend:Torchao",
            description=f"{scheme} weights and activations by torchao, under torch.compile",
            options=TorchaoOptions,
            fixed={"scheme": scheme},
            requires=("torchao",),
            devices=devices,
            tolerance=TOLERANCE,
        )
        for scheme, devices in (("fp8", ("cuda",)), ("int8", ("cpu", "cuda")))
    ]

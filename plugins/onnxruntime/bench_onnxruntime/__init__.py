"""ONNX Runtime, as a compiler."""

from dataclasses import dataclass, field
from typing import Any

from bench_backends import BackendOptions, BackendSpec, hookimpl


@dataclass(frozen=True, kw_only=True)
class OnnxRuntimeOptions(BackendOptions):
    providers: list[str] = field(default_factory=list)
    """In the order of preference. If empty, the plain one of the model's device."""
    provider_options: dict[str, dict[str, Any]] = field(default_factory=dict)


@hookimpl
def bench_register_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="onnxruntime",
            factory="bench_onnxruntime.backend:OnnxRuntime",
            description="torch.onnx.export of each target, run by ONNX Runtime",
            options=OnnxRuntimeOptions,
            requires=("onnxruntime", "onnxscript", "torch>=2.9"),
            conflicts=("cache", "sparse-attention"),  # an exported graph keeps no state
        )
    ]

"""nexfort, through `onediffx.compile_pipe`. It works only under torch 2.4."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from torch import nn

from .. import Backend, Target, Unsupported
from ..toolkit.models import temporary_variables
from ..toolkit.options import summarise
from .options import NexfortOptions
from .prepare import fuse_qkv, require_fusable

_COMPONENT_OF_TARGET = {
    "transformer": "transformer",
    "unet": "unet",
    "controlnet": "controlnet",
    "vae.decode": "vae.decoder",
    "text_encoder": "text_encoder",
    "text_encoder_2": "text_encoder_2",
}
# Without these FLUX fails in bfloat16 (siliconflow/onediff#1066). They are read on import.
_FLUX_VARIABLES = {"NEXFORT_FUSE_TIMESTEP_EMBEDDING": "0", "NEXFORT_FX_FORCE_TRITON_SDPA": "1"}


class Nexfort(Backend):
    options: NexfortOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        options = self.options
        for target in targets:
            if target.name not in _COMPONENT_OF_TARGET:
                raise Unsupported(f"compile_pipe knows no component called {target.name}")
            if options.quantize and target.device.type != "cuda":
                raise Unsupported("nexfort's quantised layers run only on a GPU")
        if options.fuse_qkv:
            require_fusable(targets)
        if "freezing" in options.mode.split(":") and os.environ.get("NEXFORT_GRAPH_CACHE") == "1":
            raise Unsupported("NEXFORT_GRAPH_CACHE=1 conflicts with the mode word freezing")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        options = self.options
        wanted = [target for target in targets if not self._is_ignored(target)]
        self.must_compile = len(wanted) == len(targets)
        with _variables_for(pipeline):
            onediffx = _import_onediffx()
            for target in wanted:
                target.notes["component"] = _COMPONENT_OF_TARGET[target.name]
                if options.fuse_qkv:  # compile_pipe's own flag does nothing for these models
                    target.notes["fused_qkv_layers"] = fuse_qkv(target)
            ignores = [*options.ignore, *_other_components(pipeline, wanted)]
            if options.quantize:
                onediffx.quantize_pipe(pipeline, ignores=ignores, quant_type=options.quantize)
            onediffx.compile_pipe(
                pipeline,
                backend="nexfort",
                options={"mode": options.mode, "memory_format": options.memory_format},
                ignores=ignores,
            )

    def _is_ignored(self, target: Target) -> bool:
        component = _COMPONENT_OF_TARGET[target.name]
        return not {component, component.split(".")[0]}.isdisjoint(self.options.ignore)


def _other_components(pipeline: Any, targets: Sequence[Target]) -> list[str]:
    """compile_pipe takes all that it is not told to ignore, and rows must compile the same."""
    roots = {target.name.split(".")[0] for target in targets}
    modules = [name for name, value in vars(pipeline).items() if isinstance(value, nn.Module)]
    return ["vae.encoder", *(name for name in modules if name not in roots)]


def _variables_for(pipeline: Any) -> AbstractContextManager[object]:
    if not type(getattr(pipeline, "transformer", None)).__name__.startswith("Flux"):
        return nullcontext()
    return temporary_variables(_FLUX_VARIABLES)


def _import_onediffx() -> Any:
    try:
        import_module("nexfort.inductor.codegen")
        return import_module("onediffx")
    except Exception as error:  # under the wrong torch, nexfort raises a bare Exception
        raise Unsupported(
            f"this interpreter has no working nexfort, which needs torch 2.4: {summarise(error)}"
        ) from error

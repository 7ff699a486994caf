"""The harness's uses of torch's private APIs. Covers torch 2.11 to 2.16, and 2.4 in workers.

Imports of compiler modules are deferred, so that they count as compile time where they belong.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree

tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only

# torch 2.11 reports skipped CUDA graphs as a performance hint. Both are warnings, and always on.
_CUDA_GRAPH_LOGS = [f"torch._inductor.cudagraph_utils.__{a}" for a in ("cudagraphs", "perf_hints")]


@dataclass(frozen=True)
class CompilerActivity:
    """Running totals for this process."""

    frames: int
    graphs: int
    cuda_graph_skips: int


def compiler_activity() -> CompilerActivity:
    counters = import_module("torch._dynamo.utils").counters
    return CompilerActivity(
        frames=counters["frames"]["total"],
        graphs=counters["stats"]["unique_graphs"],
        cuda_graph_skips=counters["inductor"]["cudagraph_skips"],
    )


def listen_to_compilers(on_message: Callable[[str, str], None]) -> None:
    """Turn on the logs `graph_breaks`, `recompiles` and `cuda_graphs`, and pass their messages on.

    `torch._logging.set_logs` would drop the user's TORCH_LOGS, or be dropped for it.
    """
    logs = import_module("torch._logging._internal")
    import_module("torch._dynamo.convert_frame")  # creates the loggers
    names = dict.fromkeys(_CUDA_GRAPH_LOGS, "cuda_graphs")
    for topic in ("graph_breaks", "recompiles"):
        logs.log_state.enable_artifact(topic)
        for name in logs.log_registry.get_artifact_log_qnames():
            if name.endswith(f".__{topic}"):
                logs.configure_artifact_log(logging.getLogger(name))
                names[name] = topic

    def overhear(topic: str, record: logging.LogRecord) -> bool:
        on_message(topic, record.getMessage())
        return True

    for name, topic in names.items():
        logging.getLogger(name).addFilter(partial(overhear, topic))


def forbid_dynamo_fallback() -> None:
    """Past its recompile limit, or on an error if so configured, Dynamo would just run eager."""
    config: Any = import_module("torch._dynamo.config")
    config.suppress_errors = False
    if hasattr(config, "fail_on_recompile_limit_hit"):
        config.fail_on_recompile_limit_hit = True


def is_being_traced() -> bool:
    """In this thread. `is_compiling` alone is also true while another one compiles."""
    compiler = torch.compiler
    return compiler.is_dynamo_compiling() or (
        compiler.is_compiling() and torch._guards.TracingContext.try_get() is not None
    )


def forget_traced_code() -> None:
    """Unlike `torch.compiler.reset`, this does not import Inductor on a machine with a GPU."""
    import_module("torch._dynamo").reset_code_caches()


def has_cuda_context() -> bool:
    """On any GPU. Asking for a card's properties initialises CUDA, but creates no context."""
    core: Any = torch._C
    cuda: Any = torch.cuda
    indices = range(cuda.device_count()) if cuda.is_initialized() else ()
    return any(core._cuda_hasPrimaryContext(index) for index in indices)


def cpu_attention_op() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def own_tensors(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The live tables of a module's own parameters and buffers, non-persistent ones included."""
    return [module._parameters, module._buffers]


def child_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


def forward_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The live tables of a module's own hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def call_site(module: torch.nn.Module, method: str) -> tuple[str, Callable[..., Any]]:
    """The attribute to replace in order to see a pipeline's calls whole, and what it now runs.

    Hooks, and the code of `Module.compile`, run between the call of a module and its `forward`.
    """
    if method == "forward" and (module._compiled_call_impl or any(forward_hooks(module))):
        return "_compiled_call_impl", module._compiled_call_impl or module._call_impl
    return method, getattr(module, method)


def global_forward_hooks() -> list[Any]:
    tables = torch.nn.modules.module
    return [*tables._global_forward_pre_hooks.values(), *tables._global_forward_hooks.values()]


def attention_backend_of_process() -> str | None:
    """The one that diffusers' attention processors use unless they have their own."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return dispatch._AttentionBackendRegistry._active_backend.value if dispatch else "native"


def plain_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """By suffix of its name: the tensor itself, or those that a quantised one is made of."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {"": tensor}
    parts = ((name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return {f".{name}{k}": v for name, part in parts for k, v in plain_tensors(part).items()}


def write_counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """How often torch has seen each written to. It does not count for inference tensors."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def is_traced_from(layer: torch.nn.Module, function: Any) -> bool:
    """Whether `function` is just `torch.compile` of the layer, or of one of its methods."""
    if getattr(getattr(function, "around", None), "_orig_mod", None) is layer:
        return True
    # By its globals, since `functools.wraps` copies the attribute to any wrapper.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    original = getattr(function, "_torchdynamo_orig_callable", None)
    return home.startswith("torch._dynamo") and getattr(original, "__self__", None) is layer


def is_compiled(layer: torch.nn.Module) -> bool:
    """By a `torch.compile` of this very layer."""
    is_wrapped = "_orig_mod" in layer._modules or layer._compiled_call_impl is not None
    return is_wrapped or hasattr(vars(layer).get("forward"), "_torchdynamo_orig_callable")


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def original_module(model: torch.nn.Module) -> torch.nn.Module:
    """What a user's own `torch.compile` has wrapped, or else `model`."""
    original: torch.nn.Module = getattr(model, "_orig_mod", model)
    return original

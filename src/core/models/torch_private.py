"""Every use of a private torch API. Covers torch 2.11 to 2.16, and 2.4 for what workers need.

Imports of compiler modules are deferred, so that they count as compile time where they belong.
"""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils import _pytree

tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten
treespec_dumps = _pytree.treespec_dumps
treespec_loads = _pytree.treespec_loads

Compiler = Literal["inductor", "dynamo"]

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


def inductor_cache_misses() -> int:
    return int(import_module("torch._dynamo.utils").counters["inductor"]["fxgraph_cache_miss"])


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
    config = _config("dynamo")
    config.suppress_errors = False
    if hasattr(config, "fail_on_recompile_limit_hit"):
        config.fail_on_recompile_limit_hit = True


def forget_traced_code() -> None:
    """Unlike `torch.compiler.reset`, this does not import Inductor on a machine with a GPU."""
    import_module("torch._dynamo").reset_code_caches()


def cpu_attention_op() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def setting_types(compiler: Compiler) -> dict[str, Any]:
    """The declared type of every setting, by dotted name."""
    return {name: entry.value_type for name, entry in _config(compiler)._config.items()}


def is_compile_option(key: str) -> bool:
    """Whether an Inductor setting works through `torch.compile(options=...)`.

    That refuses aliases and undeclared types, and comes too late for what Dynamo reads (freezing)
    and too early for what replays read (CUDA graphs).
    """
    entry = _config("inductor")._config[key]
    is_accepted = entry.alias is None and entry.value_type is not type(None)
    return is_accepted and not key.startswith(("freezing", "triton.cudagraph"))


def is_freezing(settings: Mapping[str, Any]) -> bool:
    """Whether Inductor, with these settings over its own, folds weights into the compiled code."""
    return bool(settings.get("freezing", _config("inductor").freezing))


def patch_settings(compiler: Compiler, values: Mapping[str, Any]) -> AbstractContextManager[object]:
    patch: AbstractContextManager[object] = _config(compiler).patch(dict(values))
    return patch


def inductor_modes() -> dict[str, dict[str, Any]]:
    """The settings that each mode of `torch.compile` stands for."""
    modes: dict[str, dict[str, Any]] = import_module("torch._inductor").list_mode_options()
    return modes


def autotune_backends() -> set[str]:
    """Inductor keeps no list of them, and ignores names that its source never asks about."""
    source = inspect.getsource(import_module("torch._inductor.utils"))
    return set(re.findall(r'autotune_backend\("(\w+)"', source))


def aoti_compile(program: Any, path: Path, settings: Mapping[str, Any]) -> None:
    import_module("torch._inductor").aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=dict(settings)
    )


def size_conditions(program: Any) -> str:
    """All that export and Inductor assumed of the inputs' sizes, which no package checks itself.

    Call it after compiling. The result is an expression over the sizes, `t0`, `t1` and so on.
    """
    inputs = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    inputs = inputs[len(inputs) - len(program.graph_signature.user_inputs) :]
    sizes = [size for tensor in inputs for size in tensor.shape]
    shape_env = inputs[0].fake_mode.shape_env
    return shape_env.produce_guards_expression(sizes, ignore_static=False) or "True"


def sizes_satisfy(conditions: str, sizes: Sequence[int]) -> bool:
    symbolic_shapes = import_module("torch.fx.experimental.symbolic_shapes")
    return bool(symbolic_shapes.ShapeEnv().evaluate_guards_expression(conditions, sizes))


def inductor_cache_folder() -> Path:
    return Path(import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def aoti_load(
    path: Path, device: torch.device
) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
    """The package's bare entry point, from tensors to tensors. It checks nothing.

    Single-threaded, because the pooled runner waits for each run to finish on the GPU before it
    starts the next, and records events that a CUDA graph cannot capture.
    """
    # Not `aoti_load_package`, which runs a C++ compiler for seconds just to describe the CPU.
    index = -1 if device.index is None else device.index
    loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index)
    run: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]] = loader.boxed_run
    return run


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


def linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The tanh form of GELU. On a GPU it is the product's epilogue; a CPU's is the erf form."""
    if x.is_cuda:
        return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)
    return torch.nn.functional.gelu(torch.addmm(bias, x, weight.t()), approximate="tanh")


def row_scaled_linear(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For fp8 matrices, each with a column of float32 scales. The result has the bias's dtype."""
    operands = (x, weight.t(), x_scales, weight_scales.t(), bias)
    return torch._scaled_mm(*operands, out_dtype=bias.dtype, use_fast_accum=True, out=out)


def _config(compiler: Compiler) -> Any:
    return import_module(f"torch._{compiler}.config")

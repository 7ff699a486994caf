"""The built-in backends' uses of torch's private APIs. Covers torch 2.11 to 2.16.

Imports of compiler modules are deferred, so that they count as compile time where they belong.
"""

import inspect
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch

Compiler = Literal["inductor", "dynamo"]


def allow_cuda_graph_trees_in_this_thread() -> None:
    """In older releases, only the thread that imported them has their state."""
    state = vars(import_module("torch._inductor.cudagraph_trees").local)
    state.setdefault("tree_manager_containers", {})
    state.setdefault("tree_manager_locks", defaultdict(threading.Lock))


def inductor_cache_misses() -> int:
    return int(import_module("torch._dynamo.utils").counters["inductor"]["fxgraph_cache_miss"])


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


def share_ptxas_with_compile_workers() -> None:
    """They use torch's copy, and this process Triton's until its first kernel of Inductor's.

    The copy is part of Triton's cache key, so each template would be compiled again, one by one.
    """
    import_module("torch._inductor.runtime.compile_tasks")._set_triton_ptxas_path()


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


def _config(compiler: Compiler) -> Any:
    return import_module(f"torch._{compiler}.config")

"""`torch.compile` with any backend that is registered with Dynamo."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .. import FOLLOWED_BY_DYNAMO, Backend, Target
from ..toolkit.cuda_graphs import require_no_cache
from ..toolkit.hooks import forward_under_hooks, has_cache_hook, install_under_hooks
from ..toolkit.models import map_tensors
from ..toolkit.options import require_choice
from .keep_eager import KeptEager
from .options import DynamoOptions, TracingOptions
from .settings import checked_settings
from .torch_private import allow_cuda_graph_trees_in_this_thread, patch_settings

_READ_LIVE_WEIGHTS = ("eager", "aot_eager", "cudagraphs")


class Tracer:
    """Dynamo's half of `torch.compile`, the same whichever compiler gets the graphs."""

    def __init__(self, options: TracingOptions) -> None:
        self._options = options
        self._settings = checked_settings("dynamo", options.dynamo)
        self.kept_eager = KeptEager(options.keep_eager)

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._settings:
                stack.enter_context(patch_settings("dynamo", self._settings))
            if self._options.keep_eager:
                stack.enter_context(self.kept_eager.applied())
            yield

    def prepare(self, target: Target, copies_weights: bool) -> None:
        self.kept_eager.disable_hooks(target.module)
        target.is_traced = True
        target.follows |= FOLLOWED_BY_DYNAMO | (set() if copies_weights else {"weights"})

    def compile(self, function: Callable[..., Any], **arguments: Any) -> Callable[..., Any]:
        options = self._options
        compiled: Callable[..., Any] = torch.compile(
            function, fullgraph=options.fullgraph, dynamic=options.dynamic, **arguments
        )
        return compiled

    def compile_around_caches(
        self, module: nn.Module, forward: Callable[..., Any], **arguments: Any
    ) -> Callable[..., Any]:
        """A step cache's hooks stay in Python, since Dynamo would compile each of their states.

        `forward` is the module's, hooks and all.
        """
        hooked = [each for each in module.modules() if has_cache_hook(each)]
        for each in hooked:
            install_under_hooks(each, self.compile(forward_under_hooks(each), **arguments))
            if each is not module:
                each.forward = torch.compiler.disable(each.forward)
        return forward if module in hooked else self.compile(forward, **arguments)


class Dynamo(Backend):
    must_compile = True
    needs_example = False

    def __init__(self, options: DynamoOptions) -> None:
        super().__init__(options)
        require_choice(
            "Dynamo backend", options.name, torch.compiler.list_backends(exclude_tags=())
        )
        self._tracer = Tracer(options)

    def settings(self) -> AbstractContextManager[object]:
        return self._tracer.settings()

    def compile(self, target: Target) -> Callable[..., Any]:
        name, config = self.options.name, self.options.config
        self._tracer.prepare(target, copies_weights=name not in _READ_LIVE_WEIGHTS)
        if name == "cudagraphs":
            require_no_cache(target.name, target.module, target.is_cached)
        compiled = self._tracer.compile_around_caches(
            target.module, target.forward, backend=name, options=config or None
        )
        return (
            around_cuda_graph_trees(compiled, target.device) if name == "cudagraphs" else compiled
        )


def around_cuda_graph_trees(
    compiled: Callable[..., Any], device: torch.device
) -> Callable[..., Any]:
    """Any thread may call it, and its outputs outlive the next call, as a pipeline expects."""
    this_thread = threading.local()

    @functools.wraps(compiled, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not hasattr(this_thread, "is_ready"):
            allow_cuda_graph_trees_in_this_thread()
            _create_library_handles(device)
            this_thread.is_ready = True
        torch.compiler.cudagraph_mark_step_begin()
        return map_tensors(torch.clone, compiled(*args, **kwargs))

    return call


def _create_library_handles(device: torch.device) -> None:
    """A thread gets its handles of cuBLAS and cuDNN at their first use, which a capture forbids.

    The trees warm up in one call and capture in a later one, which may come from another thread.
    """
    ones = torch.ones(2, 2, 2, 2, device=device)
    torch.conv2d(ones @ ones, ones)


def check(options: DynamoOptions) -> None:
    Dynamo(options)

"""The stage `attention:NAME`, for each of diffusers' attention backends."""

from collections.abc import Callable, Sequence
from typing import Any

import diffusers

from .. import ALL_CHANGES, Backend, ConfigError, Target, Unsupported
from ..toolkit.options import summarise, unknown
from .options import DispatchOptions


class Attention(Backend):
    needs_example = False
    options: DispatchOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        check(self.options)
        if not any(map(_processors, targets)):
            raise Unsupported("no attention in the targets goes through diffusers' dispatcher")
        try:
            with diffusers.attention_backend(self.options.name):  # checks for it, and loads it
                pass
        except (RuntimeError, ImportError, OSError) as error:
            raise Unsupported(summarise(error)) from error

    def compile(self, target: Target) -> Callable[..., Any]:
        # Not `set_attention_backend`, which in some releases changes every model of the process.
        if processors := _processors(target):
            target.notes["attention_layers"] = len(processors)
        for processor in processors:
            processor._attention_backend = diffusers.AttentionBackendName(self.options.name)
        target.follows |= ALL_CHANGES
        return target.forward


def _processors(target: Target) -> list[Any]:
    found = (vars(layer).get("processor") for layer in target.module.modules())
    return [processor for processor in found if hasattr(processor, "_attention_backend")]


def check(options: DispatchOptions) -> None:
    names = [each.value for each in diffusers.AttentionBackendName]
    if options.name not in names:
        raise ConfigError(unknown("attention backend", options.name, names))

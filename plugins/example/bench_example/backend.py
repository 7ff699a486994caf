"""Imported only in the worker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench_backends import Backend, Target, Unsupported


class Export(Backend):
    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            if target.method != "forward":
                raise Unsupported(
                    f"export takes only a forward; leave {target.name} out of targets"
                )

    def compile(self, target: Target) -> Callable[..., Any]:
        args, kwargs = target.calls[0]
        program = torch.export.export(target.module, args, kwargs, strict=self.options.strict)
        target.notes["nodes"] = len(program.graph.nodes)
        return program.module()

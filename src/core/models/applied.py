"""The mark that `optimize` leaves on a module, by which its patches are found again."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from ..contract.backend import attribute_of
from ..contract.workload import Part
from ..errors import Unsupported
from .memory import free_bytes
from .patches import Patches
from .tensors import weights_in

_MARK = "_bench_backend"


class Applied:
    """A backend on one module. Each has its own patches, so it can be restored or dropped alone."""

    def __init__(self, backend: str, name: str, module: nn.Module, log: Patches) -> None:
        def refuse_copy(memo: object) -> NoReturn:
            raise Unsupported(
                f"a copy of {name} would still run the original's weights under {backend}; "
                "copy it before optimize"
            )

        log.assign(name, module, _MARK, self)
        log.assign(name, module, "__deepcopy__", refuse_copy)
        self.backend, self.patches = backend, log.split_off(module)
        self.patches.let_go_of_replaced_weights(module)


def mark(backend: str, pipeline: Any, parts: Sequence[Part], log: Patches) -> None:
    """The first part also gets what was done beside the parts, such as to a scheduler."""
    for part in sorted(parts, key=lambda each: -each.path.count(".")):  # inner ones first
        if not applied_to(module := part.module(pipeline)):
            Applied(backend, part.name, module, log)
    if parts and (first := applied_to(parts[0].module(pipeline))):
        first.patches.take_over(log)


def applied_to(module: nn.Module) -> Applied | None:
    return vars(module).get(_MARK)


def restore_all(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the modules that were there before, since a backend may have replaced them."""
    layers = dict.fromkeys(layer for module in modules for layer in module.modules())
    undos, originals = [], list(modules)
    for applied in filter(None, map(applied_to, layers)):
        try:
            undos.append(applied.patches.undoing())
        except Unsupported as obstacle:
            raise Unsupported(f"{applied.backend} cannot be undone: {obstacle}") from None
        originals = [*map(applied.patches.original_of, originals)]
    for undo in undos:
        undo()
    return originals


@contextmanager
def undone_on_failure(
    backend: str, pipeline: Any, parts: Sequence[Part], log: Patches
) -> Iterator[None]:
    """If it cannot be, the parts refuse to run: they may be half of one model, half another."""
    held = [weight for part in parts for weight in weights_in(part.module(pipeline))]
    held = held if _has_room_for_a_copy(held) else []
    try:
        yield
    except BaseException as error:
        try:
            log.undoing()()
        except Unsupported as obstacle:
            error.add_note(problem := f"{backend} failed part-way, and {obstacle}")
            for part in parts:
                _disable(part, part.module(pipeline), problem, log)
            mark(backend, pipeline, parts, log)
        raise
    watched = [weakref.ref(weight) for weight in held if weight.is_cuda]
    del held
    if any(weight() is None for weight in watched):
        torch.cuda.empty_cache()


def _disable(part: Part, module: nn.Module, problem: str, log: Patches) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(problem)

    log.assign(part.name, module, attribute_of(module, part.method), refuse)


def _has_room_for_a_copy(weights: Sequence[torch.Tensor]) -> bool:
    """Otherwise a stage must be able to free each weight as it replaces it."""
    needed = Counter[torch.device]()
    for weight in weights:
        needed[weight.device] += weight.numel() * weight.element_size()
    return all(size < free_bytes(device) for device, size in needed.items())

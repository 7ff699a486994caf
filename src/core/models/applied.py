"""The mark that `optimize` leaves on a module, by which its patches are found again."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn

import psutil
import torch
from torch import nn

from ..contract.backend import attribute_of
from ..contract.workload import Part
from ..errors import Unsupported
from .patches import Patches
from .tensors import weights_in

_MARK = "_bench_backend"
_numbers = count()


class Applied:
    """One call of `optimize`."""

    def __init__(self, backend: str, patches: Patches) -> None:
        self.backend, self.patches, self.number = backend, patches, next(_numbers)

    def mark(self, name: str, module: nn.Module) -> None:
        def refuse_copy(memo: object) -> NoReturn:
            raise Unsupported(
                f"a copy of {name} would still run the original's weights under {self.backend}; "
                "copy it before optimize"
            )

        self.patches.assign(name, module, _MARK, self)
        self.patches.assign(name, module, "__deepcopy__", refuse_copy)

    @contextmanager
    def undone_on_failure(self, pipeline: Any, parts: Sequence[Part]) -> Iterator[None]:
        """If it cannot be, the parts refuse to run: they may be half of one model, half another."""
        held = [weight for part in parts for weight in weights_in(part.module(pipeline))]
        held = held if _has_room_for_a_copy(held) else []
        try:
            yield
        except BaseException as error:
            try:
                self.patches.undoing()()
            except Unsupported as obstacle:
                error.add_note(problem := f"{self.backend} failed part-way, and {obstacle}")
                for part in parts:
                    self._disable(part, part.module(pipeline), problem)
            raise
        watched = [weakref.ref(weight) for weight in held if weight.is_cuda]
        del held
        if any(weight() is None for weight in watched):
            torch.cuda.empty_cache()

    def _disable(self, part: Part, module: nn.Module, problem: str) -> None:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise Unsupported(problem)

        self.mark(part.name, module)
        self.patches.assign(part.name, module, attribute_of(module, part.method), refuse)


def _has_room_for_a_copy(weights: Sequence[torch.Tensor]) -> bool:
    """Otherwise a stage must be able to free each weight as it replaces it."""
    needed = Counter[torch.device]()
    for weight in weights:
        needed[weight.device] += weight.numel() * weight.element_size()
    return all(size < _free_bytes(device) for device, size in needed.items())


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    return int(psutil.virtual_memory().available)


def applied_to(module: nn.Module) -> Applied | None:
    return vars(module).get(_MARK)


def restore_all(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the modules that were there before, since a backend may have replaced them."""
    found = {each for module in modules if (each := applied_to(module))}
    undos, originals = [], list(modules)
    for applied in sorted(found, key=lambda each: -each.number):
        try:
            undos.append(applied.patches.undoing())
        except Unsupported as obstacle:
            raise Unsupported(f"{applied.backend} cannot be undone: {obstacle}") from None
        originals = [*map(applied.patches.original_of, originals)]
    for undo in undos:
        undo()
    return originals

"""The baseline."""

from collections.abc import Callable
from typing import Any

from .. import Backend, Target


class Eager(Backend):
    def compile(self, target: Target) -> Callable[..., Any]:
        return target.forward

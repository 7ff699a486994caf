"""For scripts: have Triton compile for a card that is not there, and launch nothing."""

from functools import partialmethod
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

compiled = {}
"""Each binary that would have been launched, by its hash."""


def compile_for(capability):
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.run = partialmethod(_compile_only, triton.JITFunction.run)


def _compile_only(kernel, run, *args, **kwargs):
    binary = run(kernel, *args, **kwargs | {"warmup": True})
    compiled[binary.hash] = binary

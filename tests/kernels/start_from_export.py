"""Save or load Triton's cache around one kernel, with no GPU. Prints whether it was cached."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench_backends.backends.fused.triton_cache import load_kernels, save_kernels
from bench_backends.kernels import quantise

action, folder = sys.argv[1], Path(sys.argv[2])
card = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
)
triton.runtime.driver.set_active(card)
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
quantise.launch = lambda kernel, grid, *args, **kwargs: kernel.warmup(*args, grid=grid, **kwargs)
if action == "load":
    load_kernels(folder)
quantise.quantise_fp8(torch.empty(4, 64, device="meta"))
if action == "save":
    save_kernels(folder)
print(json.dumps(hits))

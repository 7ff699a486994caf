"""Save or load Triton's cache around one kernel, with no GPU. Prints whether it was cached."""

import json
import sys
from pathlib import Path

import torch
import triton
from absent_card import compile_for

from bench_backends.backends.fused.triton_cache import load_kernels, save_kernels
from bench_backends.kernels import quantise

action, folder = sys.argv[1], Path(sys.argv[2])
compile_for(90)
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
if action == "load":
    load_kernels(folder)
quantise.quantise_fp8(torch.empty(4, 64, device="meta"))
if action == "save":
    save_kernels(folder)
print(json.dumps(hits))

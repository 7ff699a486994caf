"""Compile each Gluon kernel for Hopper with no GPU, at several shapes. Prints JSON."""

import json
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from absent_card import compile_for, compiled

from bench_backends.kernels import attention, hopper, linear
from bench_backends.kernels.causal_conv import CausalConv
from bench_backends.kernels.key_mask import kept_keys
from bench_backends.kernels.linear_8bit import FP8, Quantised
from bench_backends.kernels.sparsity import Sparsity

SHAPES = [(1, 1, 1), (2, 24, 4608), (3, 5, 77)]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(operands, head_dim, scale, is_sparse=False):
    for shape in SHAPES:
        table = kept_keys(empty(shape[0], shape[2], dtype=torch.bool))
        sparsity = Sparsity(table, empty(*shape).float()) if is_sparse else None
        for kept in None, table:
            attention._launch(operands, [empty(*shape, head_dim)] * 4, scale, kept, sparsity)


def convolve(outputs):
    for batch, frames, size in SHAPES:
        inputs = 32 * batch
        x = empty(batch, frames, size, size, inputs).movedim(-1, 1)
        weight = empty(outputs, inputs, 3, 3, 3)
        conv = CausalConv(x, x[:, :, :2] if frames > 1 else None, weight, empty(outputs))
        conv._on_hopper(conv._empty(), None, None)
        conv._replace(residual=conv._empty())._on_hopper(None, conv.bias, conv._empty())


def multiply(operands, epilogue, has_lora=False):
    def matrix(rows):
        values = empty(rows, 512, dtype=operands)
        return values if operands.itemsize > 1 else Quantised(values, empty(rows, 1).float())

    for batch, heads, tokens in SHAPES:
        x, out = matrix(batch * tokens), empty(batch * tokens, 768 * heads)
        layer = linear.Layer(matrix(768 * heads), empty(768 * heads), out.dtype)
        if has_lora:
            factors = (empty(rows, 32 * batch) for rows in out.shape)
            layer = layer._replace(low_rank=linear.LowRank(*factors))
        if epilogue == "qkv":
            norm = SimpleNamespace(weight=empty(128), eps=1e-6)
            linear._qkv_on_hopper(
                x, layer, linear.QKNorms(norm, norm, empty(tokens, 128).half(), 0.5), out
            )
        elif epilogue == "swiglu":
            linear._swiglu_on_hopper(x, layer._replace(bias=None), gate_half=int(has_lora))
        elif operands == FP8:
            linear._gelu_fp8_on_hopper(x, layer, (empty().float(), empty()), None)
        else:
            linear._on_hopper(x, layer, out, gelu=epilogue == "gelu")


def described(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name])
    counts = {word: sass.count(word.encode()) for word in ("GMMA", "WARPGROUP.DEPBAR")}
    return {"name": binary.name, "shared": binary.metadata.shared, **counts}


CASES = {
    "bf16": partial(attend, torch.bfloat16, 128, 0.1),
    "bf16, base two": partial(attend, torch.bfloat16, 128, attention.BASE_TWO),
    "bf16, small heads": partial(attend, torch.bfloat16, 64, 0.1),
    "int8": partial(attend, torch.int8, 128, 0.1),
    "fp8": partial(attend, FP8, 128, 0.1),
    "fp8, small heads": partial(attend, FP8, 64, 0.1),
    "sparse bf16": partial(attend, torch.bfloat16, 128, attention.BASE_TWO, True),
    "sparse int8, small heads": partial(attend, torch.int8, 64, 0.1, True),
    "sparse fp8": partial(attend, FP8, 128, 0.1, True),
    "convolution": partial(convolve, 96),
    "bf16 qkv": partial(multiply, torch.bfloat16, "qkv"),
    "fp8 gelu": partial(multiply, FP8, "gelu"),
    "fp8 swiglu": partial(multiply, FP8, "swiglu"),
    "int8 plain": partial(multiply, torch.int8, None),
    "bf16 swiglu with a LoRA": partial(multiply, torch.bfloat16, "swiglu", True),
    "fp8 qkv with a LoRA": partial(multiply, FP8, "qkv", True),
    "int8 gelu with a LoRA": partial(multiply, torch.int8, "gelu", True),
}

if __name__ == "__main__":
    compile_for(90)
    hopper.programs_on = lambda device: 132
    found = {}
    for name, case in CASES.items():
        compiled.clear()
        case()
        found[name] = [*map(described, compiled.values())]
    print(json.dumps(found))

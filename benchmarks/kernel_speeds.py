"""Each kernel beside the fastest library's, under sustained load and in alternating rounds.

With `--output FILE` the times are stored, and `--stored FILE` prints the table of such a file.
FlashAttention 3 takes part if fa3-fwd is installed, and cuDNN's fp8 attention if
nvidia-cudnn-frontend is.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import conv3d, gelu, scaled_dot_product_attention

from bench_backends.kernels import linear
from bench_backends.kernels.attention import (
    BASE_TWO,
    FAST_ATTENTION,
    FP8_ATTENTION,
    INT8_ATTENTION,
    attend,
)
from bench_backends.kernels.causal_conv import CausalConv
from bench_backends.kernels.head_norm import qk_norm_rope_
from bench_backends.kernels.linear_8bit import FP8, largest_row_norm, quantise_rows, scaled_linear
from bench_backends.kernels.quantise import quantise_fp8
from bench_backends.kernels.sparse_attention import FEWEST_TOKENS, Plan

Calls = dict[str, Callable[[], object]]
Race = tuple[str, Calls, Calls]
"""What is computed, the libraries' ways, and ours."""

ROUNDS = 2
ROUND_MS = 400
LIBRARIES = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
ATTENTIONS = {  # batch, heads, tokens, head size
    "FLUX.1": (1, 24, 4608, 128),
    "Wan 1.3B": (1, 12, 32760, 128),
    "SD 3.5 Large": (2, 38, 4429, 64),
}
DENSITY = 0.3
TOKENS, WIDTH = 4608, 3072  # of FLUX.1


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def elapsed_ms(call: Callable[[], object], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def graphed(call: Callable[[], object]) -> Callable[[], object]:
    """So that the time is the GPU's, and not that of launching from Python."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def sustained_ms(calls: Calls) -> dict[str, float]:
    """Half of each round brings the card to its power cap, and the other half is timed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    replays = {name: graphed(call) for name, call in calls.items()}
    for _ in range(ROUNDS):
        replays = dict(reversed(replays.items()))  # each inherits a clock from the one before
        for name, replay in replays.items():
            count = max(3, int(ROUND_MS / 2 / elapsed_ms(replay, 2)))
            elapsed_ms(replay, count)
            times[name].append(elapsed_ms(replay, count))
    return {name: median(each) for name, each in times.items()}


def library_attention(backend: SDPBackend, *inputs: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*inputs)


def cudnn_fp8_attention(*inputs: Tensor) -> Callable[[], None]:
    """With a plain cast of each input and of the output, and no search for their scales."""
    import cudnn

    types, handle = cudnn.data_type, cudnn.create_handle()
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=handle,
    )
    like, one = inputs[0], torch.ones(1, 1, 1, 1, device="cuda")
    heads = [graph.tensor(like.shape, like.stride(), types.FP8_E4M3) for _ in inputs]
    scales = [graph.tensor(one.shape, one.stride(), types.FLOAT) for _ in range(6)]
    out, _, *peaks = graph.sdpa_fp8(*heads, *scales, attn_scale=0.1, generate_stats=False)
    out.set_output(True).set_dim(like.shape).set_stride(like.stride())
    for peak in peaks:
        peak.set_output(True).set_dim(one.shape).set_stride(one.stride()).set_data_type(types.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    buffers = dict.fromkeys(scales, one) | {peak: one.clone() for peak in peaks}
    buffers[out] = torch.empty_like(like, dtype=FP8)
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

    def call() -> None:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        casts = {node: x.to(FP8) for node, x in zip(heads, inputs, strict=True)}
        graph.execute(buffers | casts, workspace, handle=handle)
        buffers[out].to(like.dtype)

    return call


def flash_attention_3(operands: torch.dtype, *inputs: Tensor) -> object:
    """In fp8, with a plain cast of each input, and no search for their scales."""
    from fa3_fwd_interface import flash_attn_func

    return flash_attn_func(*(x.transpose(1, 2).to(operands) for x in inputs))


def sparse_attention(
    operands: torch.dtype, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> Tensor:
    return attend(operands, (q, k, v), scale, plan=Plan(DENSITY))


def convolutions() -> Iterator[Race]:
    """Ours also adds the bias and a residual, and writes the sum and its norm's SiLU."""
    for channels, height, width in (96, 480, 832), (192, 240, 416):
        x, residual, out = (random(1, n, height, width, channels).movedim(-1, 1) for n in (6, 4, 4))
        weight = (random(channels, 3, 3, 3, channels) / 50).movedim(-1, 1)
        conv = CausalConv(x, x[:, :, :2], weight, random(channels), residual)
        theirs: Calls = {"cuDNN": partial(conv3d, x, weight, padding=(0, 1, 1))}
        ours: Calls = {"convolution": partial(conv.activate, conv.bias, out, needs_total=True)}
        yield f"Wan's decoder, {channels} channels, 4 frames of {width}x{height}", theirs, ours


def attentions() -> Iterator[Race]:
    for model, (batch, heads, tokens, head_dim) in ATTENTIONS.items():
        inputs = [random(batch, tokens, heads, head_dim).transpose(1, 2) for _ in range(3)]
        scale = head_dim**-0.5
        theirs: Calls = {n: partial(library_attention, b, *inputs) for n, b in LIBRARIES.items()}
        if find_spec("cudnn"):
            theirs["cuDNN in fp8"] = cudnn_fp8_attention(*inputs)
        if find_spec("fa3_fwd"):
            theirs["FlashAttention 3"] = partial(flash_attention_3, torch.bfloat16, *inputs)
            theirs["FlashAttention 3 in fp8"] = partial(flash_attention_3, FP8, *inputs)
        kernels = (FAST_ATTENTION, INT8_ATTENTION, FP8_ATTENTION)
        ours: Calls = {each.name: partial(each.operator, *inputs, scale) for each in kernels}
        scaled = (inputs[0] * (scale / BASE_TWO), *inputs[1:], BASE_TWO)
        ours["fast-attention, queries scaled"] = partial(FAST_ATTENTION.operator, *scaled)
        for each in (FAST_ATTENTION, FP8_ATTENTION) if tokens >= FEWEST_TOKENS else ():
            sparse = partial(sparse_attention, each.operands, *inputs, scale)
            ours[f"sparse-attention in {'fp8' if each.operands == FP8 else 'bfloat16'}"] = sparse
        yield f"Attention of {model}, {tokens:,} tokens, heads of {head_dim}", theirs, ours


def matmuls(name: str, operands: torch.dtype) -> Iterator[Race]:
    def problem(inputs: int, outputs: int) -> tuple[Any, linear.Layer, Callable[[], Tensor]]:
        x, weight, bias = random(TOKENS, inputs), random(outputs, inputs) / 64, random(outputs)
        library = partial(torch.addmm, bias, x, weight.t())
        if operands.itemsize == 1:
            x, weight = quantise_rows(x, operands), quantise_rows(weight, operands)
            scaled = (
                torch.compile(scaled_linear, dynamic=False) if name == "int8" else scaled_linear
            )
            library = partial(scaled, x, weight, bias, bias.dtype)
        return x, linear.Layer(weight, bias, bias.dtype), library

    x, layer, library = problem(WIDTH, 3 * WIDTH)
    norm = nn.RMSNorm(128, eps=1e-6, device="cuda", dtype=torch.bfloat16)
    norms, out = (
        linear.QKNorms(norm, norm, random(TOKENS, 128).half()),
        random(TOKENS, 3 * WIDTH),
    )

    def normed() -> None:
        qk_norm_rope_(library()[:, : 2 * WIDTH], norm, norm, rotary=norms.rotary)

    ours = partial(linear.linear_qkv, x, layer, norms, out)
    yield "FLUX.1's QKV, norm and rotary embedding", {"torch": normed}, {f"{name} matmul": ours}

    x, layer, library = problem(WIDTH, 4 * WIDTH)
    ours = partial(linear.linear_gelu, x, layer)
    if operands == FP8:
        bounds = largest_row_norm(layer.weight), layer.bias.abs().max()
        ours = partial(linear.linear_gelu_fp8, x, layer, bounds)
        theirs = lambda: quantise_fp8(library(), gelu=True)  # noqa: E731
    elif operands == torch.int8:
        activated = lambda *args: gelu(scaled_linear(*args), approximate="tanh")  # noqa: E731
        theirs = partial(torch.compile(activated), x, *layer)
    else:
        theirs = partial(torch._addmm_activation, layer.bias, x, layer.weight.t(), use_gelu=True)
    yield "FLUX.1's feed-forward up to its GELU", {"torch": theirs}, {f"{name} matmul": ours}


def measured() -> dict[str, Any]:
    races = [attentions(), convolutions()]
    races += map(matmuls, ("bfloat16", "fp8", "int8"), (torch.bfloat16, FP8, torch.int8))
    found = []
    for work, theirs, ours in (race for group in races for race in group):
        times = sustained_ms(theirs | ours)
        libraries = {name: times.pop(name) for name in theirs}
        found.append({"work": work, "libraries_ms": libraries, "ours_ms": times})
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return {"system": f"{torch.cuda.get_device_name()}, {versions}", "races": found}


def table(results: Mapping[str, Any]) -> str:
    lines = ["| Work | Kernel | µs | Fastest library | Its µs | Speed |"]
    lines += ["| --- | --- | ---: | --- | ---: | ---: |"]
    for race in results["races"]:
        for index, (kernel, ms) in enumerate(race["ours_ms"].items()):
            rivals = race["libraries_ms"].items()  # one in fp8 is a rival only of ours in fp8
            its_ms, rival = min((t, n) for n, t in rivals if "fp8" in kernel or "fp8" not in n)
            cells = [
                kernel,
                f"{1000 * ms:,.0f}",
                rival,
                f"{1000 * its_ms:,.0f}",
                f"{its_ms / ms:.2f}x",
            ]
            lines.append(f"| {'' if index else race['work']} | {' | '.join(cells)} |")
    return "\n".join([f"{results['system']}:", "", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--stored", type=Path)
    arguments = parser.parse_args()
    with torch.no_grad():
        results = json.loads(arguments.stored.read_bytes()) if arguments.stored else measured()
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()

"""Each kernel beside the fastest library's, under sustained load and in alternating rounds."""

from collections.abc import Callable, Mapping
from functools import partial
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench_backends.kernels.attention import fast_attention

ROUNDS = 3
ROUND_MS = 300
LIBRARIES = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
ATTENTION_SHAPES = {  # batch, heads, queries, keys, head size
    "FLUX.1": (1, 24, 4608, 4608, 128),
    "Wan 1.3B": (1, 12, 32760, 32760, 128),
    "Wan 1.3B, cross-attention": (1, 12, 32760, 512, 128),
    "FLUX.1 at 512x512": (1, 24, 1536, 1536, 128),
    "SDXL": (2, 10, 4096, 4096, 64),
    "SD 3.5 Large": (2, 38, 4429, 4429, 64),
}


def elapsed_ms(call: Callable[[], object], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / count


def sustained_ms(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Half of each round brings the card to its power cap, and the other half is timed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            count = max(3, int(ROUND_MS / 2 / elapsed_ms(call, 3)))
            elapsed_ms(call, count)
            times[name].append(elapsed_ms(call, count))
    return {name: median(each) for name, each in times.items()}


def library_attention(backend: SDPBackend, *inputs: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*inputs)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Attention of | Shape | Fastest library | Its ms | Our ms | Speed |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for model, (batch, heads, queries, keys, head_dim) in ATTENTION_SHAPES.items():
        inputs = [
            torch.randn(batch, tokens, heads, head_dim, device="cuda").bfloat16().transpose(1, 2)
            for tokens in (queries, keys, keys)
        ]
        calls = {
            name: partial(library_attention, each, *inputs) for name, each in LIBRARIES.items()
        }
        times = sustained_ms(calls | {"ours": partial(fast_attention, *inputs, head_dim**-0.5)})
        best = min(LIBRARIES, key=times.__getitem__)
        shape = f"{batch}x{heads} heads of {head_dim}, {queries:,} by {keys:,}"
        figures = f"{times[best]:.3f} | {times['ours']:.3f} | {times[best] / times['ours']:.2f}x"
        print(f"| {model} | {shape} | {best} | {figures} |")


if __name__ == "__main__":
    main()

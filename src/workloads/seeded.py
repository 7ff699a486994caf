"""Random values that depend only on a seed and a name: not on torch's version, nor the device."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

_MASK = 2**32 - 1
_CHUNK = 2**22  # small enough for a GPU's L2 cache to take much of the traffic
_SAMPLED_PER_TENSOR = 256
_QK_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
_SINUSOID_READERS = ("timestep_embedder.linear_1.weight", "guidance_embedder.linear_1.weight")


def fill_uniform(tensor: torch.Tensor, seed: int, name: str, mean: float, std: float) -> None:
    """Each value is a hash of its index, so it needs only integer operations, which are exact."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    offset, salt = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")
    scale = math.sqrt(12) * std / 2**24
    flat = tensor.view(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        bits = torch.arange(start + offset, start + offset + len(chunk), device=tensor.device)
        # Two rounds of xorshift and multiply. Factors below 2^31 cannot overflow an int64.
        bits &= _MASK
        bits ^= bits >> 16
        bits.mul_(0x21F0AAAD).add_(salt).bitwise_and_(_MASK)
        bits ^= bits >> 15
        bits.mul_(0x735A2D97).bitwise_and_(_MASK)
        # The top 24 bits fit a float32 exactly. Separate operations cannot be fused into one.
        chunk.copy_((bits >> 8).float().sub_(2**23).mul_(scale).add_(mean))


@contextmanager
def made_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """New weights appear where they will be used, never as a float32 copy on the host."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(previous)


def seeded_tensor(
    shape: Sequence[int], seed: int, name: str, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    tensor = torch.empty(tuple(shape), device=device, dtype=dtype)
    fill_uniform(tensor, seed, name, mean=0, std=1)
    return tensor


def seed_weights(module: nn.Module, seed: int, component: str) -> None:
    for name, parameter in _stable_names(module):
        layer = module.get_submodule(name.rpartition(".")[0])
        mean, std = _distribution(name, parameter, layer)
        # transformers 5 dropped this level from CLIP.
        stable_name = f"{component}.{name.removeprefix('text_model.')}"
        fill_uniform(parameter.data, seed, stable_name, mean, std)
        if name.endswith(_SINUSOID_READERS):
            _damp_high_frequencies(parameter.data)


def fingerprint(components: Mapping[str, nn.Module]) -> str:
    """A digest of every weight's shape and of values spread over it."""
    digest = hashlib.sha256()
    for component, module in sorted(components.items()):
        weights = [weight.detach() for _, weight in _stable_names(module)]
        samples = [w.flatten()[:: 1 + w.numel() // _SAMPLED_PER_TENSOR] for w in weights]
        digest.update(repr((component, [tuple(weight.shape) for weight in weights])).encode())
        digest.update(torch.cat(samples).float().cpu().numpy().tobytes() if samples else b"")
    return digest.hexdigest()[:16]


def _damp_high_frequencies(weight: torch.Tensor) -> None:
    """Make the model smooth in its timestep and guidance.

    FLUX scales both by 1000 in its own dtype, so guidance 3.5 is 3504 in bfloat16 and 3500 in the
    reference. Undamped, that alone multiplies eager's error, and with it the error allowed.
    """
    frequencies = weight.shape[1] // 2  # cosines then sines, each falling from 1 by 13 octaves
    halvings = [max(0, 9 - 13 * index // frequencies) for index in range(frequencies)]
    weight.mul_(weight.new_tensor([2.0**-count for count in halvings] * 2))


def _stable_names(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    yield from sorted(module.named_parameters(), key=lambda named: named[0])


def _distribution(name: str, parameter: nn.Parameter, layer: nn.Module) -> tuple[float, float]:
    """The mean and deviation of a weight, chosen so that faults change the output.

    Under PyTorch's defaults attention is nearly uniform and the gates nearly shut, so a skipped
    block or an ignored prompt hides within bfloat16's rounding error.
    """
    *path, kind = name.split(".")
    if "norm" in type(layer).__name__.lower():
        if kind == "bias":
            return 0, 0.1
        # Gains differ from each other, or a backend could swap two of them unseen.
        sharpens_attention = bool(path) and path[-1] in _QK_NORMS
        return (1.5, 0.3) if sharpens_attention else (1, 0.1)
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        is_modulation = len(path) > 1 and path[-1] == "linear" and path[-2].startswith("norm")
        if is_modulation and kind == "bias":
            return 0, 0.5
        return 0, 1 / math.sqrt(3 * layer.weight[0].numel())  # PyTorch's default
    if isinstance(layer, nn.Embedding):
        return 0, 1
    return (0, 1 / math.sqrt(parameter.shape[-1])) if parameter.dim() else (1, 0.1)

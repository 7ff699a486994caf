"""Random values that depend only on a seed and a name: not on torch's version, nor the device."""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_MASK = 2**32 - 1
_CHUNK = 2**22  # small enough for a GPU's L2 cache to take much of the traffic
_QK_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")
# Z-Image normalises what each layer adds. At a gain of 1, rounding errors grow with every block.
_OUTPUT_NORMS = ("attention_norm2", "ffn_norm2")
_ADDS_ONE = re.compile(r"Krea2|ZeroCenter|Gemma")
"""Norms whose gain is one more than their weight."""
_SINUSOID_READERS = ("timestep_embedder.linear_1.weight", "guidance_embedder.linear_1.weight")
# What shifts, scales and gates the layers of a block.
_MODULATION = re.compile(
    r"(\bnorm[^.]*\.linear|(img|txt)_mod\.1|adaLN_modulation\.\d|adaln_proj\.linear)\.bias$"
    r"|scale_shift_table$"
)
_MODULATION_STD = 0.5
_TEXT_GAIN = 8
_TEXT_SHARE = 16
# Linear layers that need more than PyTorch's default deviation, and how many times more.
_GAINS = {
    # These models' modulation has no bias, and its input is small.
    r"stream_modulation[\w.]*\.linear\.weight$|^modulation\.1\.weight$": 24,
    # Nine tenths of Wan's text are padding, which would drown out the prompt.
    r"condition_embedder\.text_embedder\.linear_\d\.weight$": 3,
    # So would the registers with which LTX-2 pads its text.
    r"caption_projection\.linear_\d\.weight$": 2,
    # A UNet has no QK norm to sharpen its attention.
    r"attentions\.\d+\.transformer_blocks\.\d+\.attn\d\.to_[qk]\.weight$": 2.5,
    # Its skip connections would drown out the transformers.
    r"attentions\.\d+\.proj_out\.weight$": 3,
}


def fill_uniform(
    tensor: torch.Tensor,
    seed: int,
    name: str,
    mean: float,
    std: float,
    device: torch.device | None = None,
) -> None:
    """Each value is a hash of its index, so it needs only integer operations, which are exact.

    `device` does them, wherever the tensor is.
    """
    device = device or tensor.device
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    offset, salt = int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")
    scale = math.sqrt(12) * std / 2**24
    flat = tensor.view(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        bits = torch.arange(start + offset, start + offset + len(chunk), device=device)
        # Two rounds of xorshift and multiply. Factors below 2^31 cannot overflow an int64.
        bits &= _MASK
        bits ^= bits >> 16
        bits.mul_(0x21F0AAAD).add_(salt).bitwise_and_(_MASK)
        bits ^= bits >> 15
        bits.mul_(0x735A2D97).bitwise_and_(_MASK)
        # The top 24 bits fit a float32 exactly. Separate operations cannot be fused into one.
        chunk.copy_((bits >> 8).float().sub_(2**23).mul_(scale).add_(mean).to(tensor.dtype))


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


class UndrawnWeights(TorchFunctionMode):
    """New parameters stay uninitialised. Drawing a large model's would take a CPU minutes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first = args[0] if args else (kwargs or {}).get("tensor")
        is_drawing = getattr(func, "__name__", "").endswith(("uniform_", "normal_"))
        return (
            first if is_drawing and isinstance(first, nn.Parameter) else func(*args, **kwargs or {})
        )


def seeded_tensor(
    shape: Sequence[int], seed: int, name: str, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    tensor = torch.empty(tuple(shape), device=device, dtype=dtype)
    fill_uniform(tensor, seed, name, mean=0, std=1)
    return tensor


def seed_weights(
    module: nn.Module, seed: int, component: str, device: torch.device | None = None
) -> None:
    for name, parameter in module.named_parameters():
        layer = module.get_submodule(name.rpartition(".")[0])
        mean, std = _distribution(name, parameter, layer)
        # transformers 5 dropped this level from CLIP.
        stable_name = f"{component}.{name.removeprefix('text_model.')}"
        fill_uniform(parameter.data, seed, stable_name, mean, std, device)
        if name.endswith(_SINUSOID_READERS):
            _damp_high_frequencies(parameter.data)
        _amplify_short_text(type(module).__name__, name, parameter.data)


def _amplify_short_text(model: str, name: str, weight: torch.Tensor) -> None:
    """A prompt of a dozen tokens among thousands would be lost within the rounding error, so its
    values are made larger. Where text has no layers of its own, it gets some of the channels."""
    if model.startswith("HunyuanVideo15") and name.endswith("add_v_proj.weight"):
        weight.mul_(_TEXT_GAIN)
    elif model.startswith("MiniMaxH3") and name.endswith("adaln_proj.linear.bias"):
        _, text, _ = weight.view(3, 6, -1)  # by modality
        text[1] += _TEXT_GAIN  # the scale before attention, which queries and keys lose again
    elif model.startswith(("Krea2", "QwenImage21")):
        if re.match(r"txt_in\.(linear_2|out_layer)", name):
            weight[: len(weight) // _TEXT_SHARE] *= _TEXT_GAIN
        elif re.match(r"img_in|transformer_blocks.*\.(to_out\.0|out|down)\.", name):
            weight[: len(weight) // _TEXT_SHARE] /= _TEXT_GAIN**2
        elif re.match(r"transformer_blocks.*\.to_v", name):
            weight[:, : weight.shape[1] // _TEXT_SHARE] *= 2 * _TEXT_GAIN
        elif re.match(r"transformer_blocks.*\.scale_shift_table", name):
            weight[:, : weight.shape[1] // _TEXT_SHARE] /= _TEXT_GAIN


def _damp_high_frequencies(weight: torch.Tensor) -> None:
    """Make the model smooth in its timestep and guidance.

    FLUX scales both by 1000 in its own dtype, so guidance 3.5 is 3504 in bfloat16 and 3500 in the
    reference. Undamped, that alone multiplies eager's error, and with it the error allowed.
    """
    frequencies = weight.shape[1] // 2  # cosines then sines, each falling from 1 by 13 octaves
    halvings = [max(0, 9 - 13 * index // frequencies) for index in range(frequencies)]
    weight.mul_(weight.new_tensor([2.0**-count for count in halvings] * 2))


def _distribution(name: str, parameter: nn.Parameter, layer: nn.Module) -> tuple[float, float]:
    """The mean and deviation of a weight, chosen so that faults change the output.

    Under PyTorch's defaults attention is nearly uniform and the gates nearly shut, so a skipped
    block or an ignored prompt hides within bfloat16's rounding error.
    """
    *path, kind = name.split(".")
    if "norm" in type(layer).__name__.lower():
        if kind == "bias":
            return 0, 0.1
        if path and path[-1] in _OUTPUT_NORMS:
            return 0.25, 0.025
        # Gains differ from each other, or a backend could swap two of them unseen.
        sharpens_attention = bool(path) and path[-1] in _QK_NORMS
        mean, std = (1.5, 0.3) if sharpens_attention else (1, 0.1)
        return mean - bool(_ADDS_ONE.search(type(layer).__name__)), std
    if _MODULATION.search(name):
        return 0, _MODULATION_STD
    if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        gain = next((gain for pattern, gain in _GAINS.items() if re.search(pattern, name)), 1)
        return 0, gain / math.sqrt(3 * layer.weight[0].numel())  # at 1, PyTorch's default
    if isinstance(layer, nn.Embedding):
        return 0, 1
    return (0, 1 / math.sqrt(parameter.shape[-1])) if parameter.dim() else (1, 0.1)

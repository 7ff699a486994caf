"""`fast_attention` as a torch operator, which works in eager, under Inductor and in CUDA graphs."""

import functools

import torch
from torch import Tensor
from triton.errors import TritonError

from .hopper_attention import attend

HEAD_DIMS = (64, 128)

_HOPPER = (9, 0)
_FEWEST_KEYS = 1024
_FEWEST_FLOPS = 10**11
"""Below these, a tile's set-up and the launch from Python are too large a share of the time."""
_TOLERANCE = 0.01


@torch.library.custom_op("bench_backends::fast_attention", mutates_args=())
def fast_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """As `scaled_dot_product_attention`, for the inputs that `is_supported` admits."""
    if not is_supported(query, key, value, scale):
        raise ValueError(f"fast_attention cannot take {query.dtype}{list(query.shape)} like this")
    out: Tensor = _output_for(query, key, value, scale)
    with torch.cuda.device(query.device):
        programs = torch.cuda.get_device_properties(query.device).multi_processor_count
        attend(query, key, value, out, scale, programs)
    return out


@fast_attention.register_fake
def _output_for(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """In the query's order of dimensions, as torch's is, so that merging heads copies nothing."""
    out = torch.empty_like(query)
    return out if out.stride(3) == 1 else query.new_empty(query.shape)


def is_supported(query: Tensor, key: Tensor, value: Tensor, scale: float) -> bool:
    tensors = (query, key, value)
    if not all(x.dim() == 4 and x.dtype == torch.bfloat16 and x.is_cuda for x in tensors):
        return False
    is_matched = key.shape == value.shape and query.shape[:2] == key.shape[:2]
    is_matched = is_matched and query.shape[3] == key.shape[3] and query.shape[3] in HEAD_DIMS
    is_together = query.device == key.device == value.device
    return is_matched and is_together and scale > 0 and query.numel() > 0 and key.numel() > 0


def is_faster(query: Tensor, key: Tensor) -> bool:
    return key.shape[2] >= _FEWEST_KEYS and 4 * query.numel() * key.shape[2] >= _FEWEST_FLOPS


@functools.cache
def obstacle_on(device: torch.device, head_dim: int) -> str | None:
    """Gluon is experimental, so the kernel must agree with torch on this card, with this Triton."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != _HOPPER:
        return "needs a Hopper GPU, such as an H100"
    if head_dim not in HEAD_DIMS:
        return f"takes no heads of {head_dim}"
    generator = torch.Generator(device).manual_seed(0)
    inputs = torch.randn(3, 2, 2, 300, head_dim, device=device, generator=generator).bfloat16()
    inputs[0, 1] *= 256  # large enough for the second pass
    query, key, value = inputs.double()
    expected = (query @ key.mT / 8).softmax(-1) @ value
    try:
        error = (fast_attention(*inputs, 1 / 8) - expected).norm() / expected.norm()
    except TritonError as failure:
        return f"cannot be compiled by this Triton: {type(failure).__name__}"
    return None if error < _TOLERANCE else f"is {error:.2g} off torch's attention on this GPU"

"""A perceptual distance, which minds a changed shape more than a shifted texture."""

import functools
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

_MODEL = "facebook/dinov2-small"
_SIDE = 224
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet


def distance(pictures: Tensor, originals: Tensor) -> float:
    model = _model(pictures.device)
    mean, deviation = (pictures.new_tensor(each)[:, None, None] for each in (_MEAN, _DEVIATION))

    def of_frame(*pair: Tensor) -> float:
        small = functional.interpolate(torch.stack(pair), _SIDE, mode="bilinear", antialias=True)
        first, second = model((small - mean) / deviation).last_hidden_state[:, 1:]
        return max(0.0, 1 - functional.cosine_similarity(first, second, dim=-1).mean().item())

    return fmean(map(of_frame, pictures, originals))


@functools.cache
def _model(device: torch.device) -> Any:
    return AutoModel.from_pretrained(_MODEL).to(device).eval()

"""Lumiere: a video model made of temporal layers hooked into an image UNet."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch
from torch import nn

from .. import Call, Part
from ..toolkit.pipelines.seeded import fill_uniform, seeded_tensor
from .module import ModuleWorkload
from .options import LumiereOptions

_UNET_PACKAGE = "denoising_diffusion_pytorch"
_CHANNELS = 3
_TIME_GAIN = 0.1
_SKIP_WEIGHT = 0.25


class Lumiere(ModuleWorkload):
    """The step is the whole model. What is compiled is the UNet in it, hooks and all."""

    parts = (Part("unet", "model.model"), Part("model", "model", default=False))

    def __init__(self, options: LumiereOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        model = _build(options).to(device, dtype)
        _seed_weights(model, options.seed)
        self.adopt(model, self._inputs(0), self._inputs(1), "seeded random weights")

    def _inputs(self, turn: int) -> Call:
        options = self.options
        shape = (options.batch, _CHANNELS, options.frames, options.height, options.width)
        video = seeded_tensor(shape, options.seed + turn, "video", self.device, self.dtype)
        return Call((video,), {"time": video.new_full((options.batch,), 1 / (1 + turn))})


def _build(options: LumiereOptions) -> Any:
    unet = _karras_unet()(
        image_size=options.height,
        dim=8,
        dim_max=768,
        channels=_CHANNELS,
        num_downsamples=options.downsamples,
        num_blocks_per_stage=options.depth,
    )
    model = import_module("lumiere_pytorch").MPLumiere(
        unet,
        image_size=options.height,
        unet_time_kwarg="time",
        conv_module_names=["downs.1", "ups.1"],
        attn_module_names=["mids.0"],
        downsample_module_names=["downs.1"],
        upsample_module_names=["ups.1"],
    )
    # Only hooks tie these to the UNet that runs them. Its float32 reference must reach them too.
    temporal = (model.convs, model.attns, model.downsamples, model.upsamples)
    model.model.temporal = nn.ModuleDict({str(i): layers for i, layers in enumerate(temporal)})
    return model


def _seed_weights(model: Any, seed: int) -> None:
    """So that a fault in any layer stands far above the rounding of a GPU's TF32 convolutions."""
    for name, weight in model.named_parameters():
        # Gains start at zero, and with them the output: any backend would match that. At 1, those
        # of the time embedding make activations, and rounding errors, grow with each block.
        gain = _TIME_GAIN if ".to_emb." in name else 1
        mean, std = (gain, gain / 10) if name.endswith("gain") else (0, 1)
        fill_uniform(weight.data, seed, name, mean, std)
    # At full weight, the skip connections drown out the innermost layers.
    for decoder in (decoder for decoder in model.model.ups if decoder.needs_skip):
        for convolution in (decoder.res_conv, decoder.block1[1]):
            convolution.weight.data.chunk(2, dim=1)[1].mul_(_SKIP_WEIGHT)


def _karras_unet() -> Any:
    """Without its package's `__init__`, which imports torchvision and much else for training."""
    if _UNET_PACKAGE not in sys.modules and (spec := find_spec(_UNET_PACKAGE)):
        sys.modules[_UNET_PACKAGE] = module_from_spec(spec)
    return import_module(f"{_UNET_PACKAGE}.karras_unet").KarrasUnet


def check(options: LumiereOptions) -> list[str]:
    _karras_unet()  # so that a backend's `keep_eager` can name functions of that module
    return [part.name for part in Lumiere.parts]

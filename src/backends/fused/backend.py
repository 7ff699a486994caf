"""The backend: what it accepts, and how a model family's step is put in place."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel, HunyuanDiT2DModel

from ... import Backend, Target, Unsupported
from ...kernels.launching import compiled_on_first_call
from ...toolkit.cuda_graphs import CudaGraphed
from ...toolkit.models import autocast_dtype
from ..options import FusedOptions
from ..prepare import to_channels_last
from ..toolchain import triton_obstacle
from .flux import Flux
from .guards import Arguments, refusal, seal_weights
from .hunyuan import Hunyuan
from .obstacles import eight_bit_obstacle, model_obstacle
from .parts import Kernels
from .scheduling import keep_timesteps_on_host
from .stock import Stock
from .vae import decode

_DENOISERS: dict[type, type[Flux | Hunyuan]] = {
    FluxTransformer2DModel: Flux,
    HunyuanDiT2DModel: Hunyuan,
}
_WAY_OUT = "The option targets can leave it out"


class Fused(Backend):
    must_compile = True
    needs_example = False
    options: FusedOptions

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        for target in targets:
            if lack := triton_obstacle(target.device.type):
                raise Unsupported(f"{target.name} is on {target.device}, and fusing it {lack}")
            if obstacle := self._obstacle(target):
                raise refusal(target.name, obstacle)
            if _is_denoiser(target) and target.calls:
                for call in target.calls:
                    _arguments_of(target).select(*call)

    def compile(self, target: Target) -> Callable[..., Any]:
        fuse = self._fuse_denoiser if _is_denoiser(target) else self._fuse_decoder
        target.follows.add("training")  # these models have no dropout
        if not self._is_quantised(target):
            target.follows.add("weights")
        return fuse(target)

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        super().compile_pipeline(pipeline, targets)
        if any(map(_is_denoiser, targets)):
            keep_timesteps_on_host(pipeline)

    def _fuse_decoder(self, target: Target) -> Callable[..., Any]:
        decoder = target.module.get_submodule("decoder")
        target.follows |= {"storage", "autocast"}  # torch's convolutions read the live weights
        to_channels_last(decoder)
        fused = _prepared(functools.partial(decode, decoder), target.device)

        def forward(sample: torch.Tensor, latent_embeds: torch.Tensor | None = None) -> Any:
            if latent_embeds is not None:
                raise refusal(target.name, "the argument latent_embeds")
            if sample.dtype == torch.float64:
                raise refusal(target.name, "float64")
            return fused(sample)

        decoder.forward = forward
        return target.forward

    def _fuse_denoiser(self, target: Target) -> Callable[..., Any]:
        model, arguments = target.module, _arguments_of(target)
        dtype, config = next(model.parameters()).dtype, cast(Any, model).config
        kernels = Kernels.of(self.options.precision, config.attention_head_dim)
        step = _prepared(_DENOISERS[type(model)](model, kernels), target.device)
        if self._is_quantised(target):
            seal_weights(target.name, model)
        cuda_graphs = self.options.cuda_graphs and target.device.type == "cuda"
        target.notes.update(kernels.substitutes(target.device, dtype), cuda_graphs=cuda_graphs)
        if cuda_graphs:
            step = CudaGraphed(target, step)
        target.follows.add("autocast")  # `forward` turns it off, where that changes no dtype

        @functools.wraps(target.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            inputs = arguments.select(args, kwargs)
            if (given := inputs["hidden_states"].dtype) != dtype:
                raise refusal(target.name, f"inputs in {given} to weights in {dtype}")
            if (narrowed := autocast_dtype(target.device.type)) not in (None, dtype):
                raise refusal(target.name, f"autocast to {narrowed} with weights in {dtype}")
            with torch.autocast(target.device.type, enabled=False):
                return step(**inputs)

        return forward

    def _obstacle(self, target: Target) -> str | None:
        model: Any = target.module
        if not _is_denoiser(target) and (type(model), target.method) != (AutoencoderKL, "decode"):
            known = ", ".join([*(kind.__name__ for kind in _DENOISERS), "AutoencoderKL.decode"])
            return f"{type(model).__name__}.{target.method}; they know {known}. {_WAY_OUT}"
        obstacle = model_obstacle(model, Stock.for_model(model))
        if self._is_quantised(target):
            return obstacle or eight_bit_obstacle(model, target.device, self.options.precision)
        return obstacle

    def _is_quantised(self, target: Target) -> bool:
        return self.options.precision != "model" and _is_denoiser(target)


def _prepared(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    if device.type != "cuda":  # Triton's interpreter compiles nothing
        return function
    compiled = compiled_on_first_call(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.cuda.device(device):  # Triton launches on the current GPU
            return compiled(*args, **kwargs)

    return call


def _is_denoiser(target: Target) -> bool:
    return type(target.module) in _DENOISERS and target.method == "forward"


def _arguments_of(target: Target) -> Arguments:
    implemented = inspect.signature(_DENOISERS[type(target.module)].__call__).parameters
    return Arguments(target.name, target.forward, implemented)

"""What every diffusers pipeline has in common as a workload."""

import inspect
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import torch
from PIL import Image
from torch import nn

from .. import ConfigError, Part, Workload
from .options import DEFAULT_PROMPT, PipelineOptions
from .seeded import fingerprint

_DENOISERS = ("transformer", "unet")
_DECODERS = ("vae", "vqvae", "movq")
_OTHER_STEPS = 2
_ARGUMENT_OF_OPTION = {
    "height": "height",
    "width": "width",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "prompt": "prompt",
}


class DiffusersWorkload(Workload):
    options: PipelineOptions

    def __init__(self, options: PipelineOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        self.pipeline = self.build_pipeline()
        self.pipeline.set_progress_bar_config(disable=True)
        for module in self._modules().values():
            module.eval().requires_grad_(False)
        self.parts = find_parts(self._modules())
        self.step = self.parts[0].name
        self._parameters = inspect.signature(self.pipeline.__call__).parameters
        # Made once, so that making them is no part of a timed generation.
        self._arguments = self.arguments(other=False)

    @abstractmethod
    def build_pipeline(self) -> Any:
        """The pipeline, on its device and in its dtype."""

    @abstractmethod
    def describe_weights(self) -> str:
        """Where the weights come from, in a few words."""

    def arguments(self, other: bool) -> dict[str, Any]:
        arguments = call_arguments(self.options, self._parameters)
        if other and "prompt" in arguments:
            arguments["prompt"] = _another_prompt(arguments["prompt"])
        if other and "num_inference_steps" in self._parameters:
            arguments["num_inference_steps"] = _OTHER_STEPS
        return arguments

    def generate(self) -> Any:
        return self._call(self._arguments, self.options.seed)

    def generate_other(self) -> Any:
        return self._call(self.arguments(other=True), self.options.seed + 1)

    def image(self, output: Any) -> Image.Image | None:
        """The batch, side by side."""
        images = getattr(output, "images", None)
        if not isinstance(images, list) or not isinstance(images[0], Image.Image):
            return None
        width, height = images[0].size
        strip = Image.new("RGB", (width * len(images), height))
        for position, image in enumerate(images):
            strip.paste(image, (position * width, 0))
        return strip

    def describe(self) -> dict[str, Any]:
        modules = self._modules()
        return {
            "summary": self.describe_weights(),
            "class": type(self.pipeline).__name__,
            "fingerprint": fingerprint(modules),
            "parameters": {
                name: sum(weight.numel() for weight in module.parameters())
                for name, module in modules.items()
            },
        }

    def _call(self, arguments: dict[str, Any], seed: int) -> Any:
        torch.manual_seed(seed)  # for a pipeline that draws without its generator
        if "generator" in self._parameters:
            # A new one each time: a used generator gives another image.
            arguments = {**arguments, "generator": torch.Generator().manual_seed(seed)}
        return self.pipeline(**arguments)

    def _modules(self) -> dict[str, nn.Module]:
        components = self.pipeline.components.items()
        return {name: module for name, module in components if isinstance(module, nn.Module)}


def find_parts(components: Collection[str]) -> list[Part]:
    """The denoiser first, then the decoder, then the text encoders, which are not defaults."""
    denoisers = [name for name in _DENOISERS if name in components]
    if not denoisers:
        raise ConfigError(f"the pipeline has no denoiser: no {' or '.join(_DENOISERS)}")
    encoders = sorted(name for name in components if name.startswith("text_encoder"))
    return [
        *(Part(name, name) for name in denoisers),
        *(Part(f"{name}.decode", name, "decode") for name in _DECODERS if name in components),
        *(Part(name, name, default=False) for name in encoders),
    ]


def call_arguments(options: PipelineOptions, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The options as arguments of the pipeline's call. One that it cannot take is an error."""
    arguments: dict[str, Any] = {"prompt": DEFAULT_PROMPT} if "prompt" in parameters else {}
    for option, argument in _ARGUMENT_OF_OPTION.items():
        if (value := getattr(options, option)) is not None:
            if argument not in parameters:
                raise ConfigError(f"this pipeline takes no {argument}; leave {option} out")
            arguments[argument] = value
    batch_names = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
    if batch_name := next((name for name in batch_names if name in parameters), None):
        arguments[batch_name] = options.batch
    elif options.batch != 1:
        raise ConfigError("this pipeline takes no batch size; leave batch out")
    if "use_resolution_binning" in parameters:
        arguments["use_resolution_binning"] = False  # or it runs a size of its own choosing
    return arguments


def _another_prompt(prompt: str) -> str:
    """The same words backwards where that differs, since some shapes follow a prompt's length."""
    backwards = " ".join(reversed(prompt.split()))
    return backwards if backwards != prompt else f"not {prompt}"

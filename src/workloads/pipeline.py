"""What every diffusers pipeline has in common as a workload."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from .. import ConfigError, Workload
from .noise import portable_noise
from .options import DEFAULT_PROMPT, PipelineOptions
from .parts import find_parts, modules_of
from .seeded import fingerprint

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
        for module in modules_of(self.pipeline).values():
            module.eval().requires_grad_(False)
        self.parts = find_parts(modules_of(self.pipeline))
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
        output = self._call(self.arguments(other=True), self.options.seed + 1)
        for image in _pictures(output):
            width, height = image.size
            if self.options.width not in (None, width) or self.options.height not in (None, height):
                raise ConfigError(
                    f"the pipeline rounds this size to {width}x{height}; ask for that"
                )
        return output

    def image(self, output: Any) -> Image.Image | None:
        """The batch, side by side."""
        images = _pictures(output)
        if not images:
            return None
        width, height = images[0].size
        strip = Image.new("RGB", (width * len(images), height))
        for position, image in enumerate(images):
            strip.paste(image, (position * width, 0))
        return strip

    def describe(self) -> dict[str, Any]:
        modules = modules_of(self.pipeline)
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
        try:
            # A new generator each time: a used one gives another image.
            with portable_noise(seed) as generator:
                seeded = {"generator": generator} if "generator" in self._parameters else {}
                return self.pipeline(**arguments, **seeded)
        except TypeError as error:
            if "BFloat16" not in str(error):
                raise
            # Older pipelines hand their result to NumPy, which has no such type.
            raise ConfigError(
                "this pipeline cannot run in bfloat16; try --dtype float16"
            ) from error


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


def _pictures(output: Any) -> list[Image.Image]:
    return [image for image in getattr(output, "images", ()) if isinstance(image, Image.Image)]


def _another_prompt(prompt: str) -> str:
    """The same words backwards where that differs, since some shapes follow a prompt's length."""
    backwards = " ".join(reversed(prompt.split()))
    return backwards if backwards != prompt else f"not {prompt}"

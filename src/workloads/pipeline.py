"""What every diffusers pipeline has in common as a workload."""

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from .. import ConfigError, Workload
from .call import BATCH_ARGUMENTS, call_arguments, needed_pictures, parameters_of, require_taken
from .embeddings import for_batch, load_embeddings
from .module import describe_modules, freeze
from .noise import portable_noise
from .options import PipelineOptions
from .parts import find_parts, modules_of
from .pictures import Size, opened_pictures, pictures_in, seeded_picture, side_by_side

_OTHER_STEPS = 2
_USUAL_PICTURE_SIDE = 512


class DiffusersWorkload(Workload):
    options: PipelineOptions

    def __init__(self, options: PipelineOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        self.pipeline = self.build_pipeline()
        self.pipeline.set_progress_bar_config(disable=True)
        if options.lora:
            self._load_lora()
        for module in modules_of(self.pipeline).values():
            freeze(module)
        self.parts = find_parts(self.pipeline)
        self.step = self.parts[0].name
        self._parameters = parameters_of(type(self.pipeline))
        # Made once, so that making them is no part of a timed generation.
        self._arguments = self.arguments(other=False)

    @abstractmethod
    def build_pipeline(self) -> Any:
        """The pipeline, on its device and in its dtype."""

    @abstractmethod
    def describe_weights(self) -> str:
        """Where the weights come from, in a few words."""

    def prompt_embeddings(self, other: bool) -> dict[str, torch.Tensor]:
        """What the pipeline takes in place of a prompt, if anything, for the whole batch."""
        if not self.options.embeddings:
            return {}
        embeddings = load_embeddings(self.options.embeddings)
        require_taken("embeddings", embeddings, type(self.pipeline))
        for name, tensor in embeddings.items():
            if tensor.is_floating_point():
                tensor = tensor.to(self.dtype).roll(int(other), dims=-1)
            embeddings[name] = for_batch(tensor.to(self.device), name, self.options.batch)
        return embeddings

    def arguments(self, other: bool) -> dict[str, Any]:
        arguments = call_arguments(self.options, type(self.pipeline))
        arguments |= self._pictures(other)
        if other:
            arguments |= self._another_request(arguments)
        if embeddings := self.prompt_embeddings(other):
            arguments |= embeddings | {name: 1 for name in BATCH_ARGUMENTS if name in arguments}
            # Pipelines refuse a text beside its embedding, even their own default.
            texts = (
                name.removesuffix("_embeds") for name in embeddings if name.endswith("_embeds")
            )
            arguments |= {name: None for name in texts if name in self._parameters}
        return arguments

    def generate(self) -> Any:
        return self._call(self._arguments, self.options.seed)

    def generate_other(self) -> Any:
        output = self._call(self.arguments(other=True), self.options.seed + 1)
        is_enlarged = "Upscale" in type(self.pipeline).__name__
        for width, height in () if is_enlarged else (p.size for p in pictures_in(output)):
            if self.options.width not in (None, width) or self.options.height not in (None, height):
                raise ConfigError(
                    f"the pipeline rounds this size to {width}x{height}; ask for that"
                )
        return output

    def generate_resized(self, height: int, width: int) -> Any:
        resized = copy.copy(self)
        resized.options = replace(self.options, height=height, width=width)
        return resized.generate_other()

    def image(self, output: Any) -> Image.Image | None:
        pictures = pictures_in(output)
        return side_by_side(pictures) if pictures else None

    def describe(self) -> dict[str, Any]:
        options, facts = self.options, [self.describe_weights()]
        if options.lora:
            facts.append("a fused LoRA" if options.fuse_lora else "an unfused LoRA")
        if options.embeddings:
            facts.append("prompt embeddings from a file")
        if seeded := set(needed_pictures(type(self.pipeline))) - options.call.keys():
            facts.append(f"a seeded picture as {' and '.join(sorted(seeded))}")
        description = {"summary": ", ".join(facts), "class": type(self.pipeline).__name__}
        # Only a call of plain values can be written down for the user to repeat.
        if not any(isinstance(v, torch.Tensor | Image.Image) for v in self._arguments.values()):
            description["call"] = self._arguments  # type: ignore[assignment]
        return description | describe_modules(modules_of(self.pipeline))

    def _load_lora(self) -> None:
        options, pipeline = self.options, self.pipeline
        if not hasattr(pipeline, "load_lora_weights"):
            raise ConfigError(f"lora: {type(pipeline).__name__} cannot load one")
        pipeline.load_lora_weights(options.lora)
        if not (adapters := pipeline.get_active_adapters()):  # diffusers only logs this
            raise ConfigError(f"lora: no weight in {options.lora} belongs to this model")
        pipeline.set_adapters(adapters, options.lora_scale)
        if options.fuse_lora:
            pipeline.fuse_lora()
            pipeline.unload_lora_weights()

    def _pictures(self, other: bool) -> dict[str, Any]:
        options, pictures = self.options, opened_pictures(self.options.call)
        for name in needed_pictures(type(self.pipeline)):
            if name not in options.call:
                pictures[name] = seeded_picture(name, self._picture_size(), options.seed + other)
            elif isinstance(given := pictures.get(name), Image.Image):
                size = (options.width or given.width, options.height or given.height)
                pictures[name] = given.resize(size)
        return pictures

    def _picture_size(self) -> Size:
        latent = getattr(self.parts[0].module(self.pipeline).config, "sample_size", None)
        scale = getattr(self.pipeline, "vae_scale_factor", None)
        side = latent * scale if isinstance(latent, int) and scale else _USUAL_PICTURE_SIDE
        return self.options.width or side, self.options.height or side

    def _another_request(self, arguments: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if "prompt" in arguments:
            changes["prompt"] = _another_prompt(arguments["prompt"])
        if "class_labels" in arguments:
            changes["class_labels"] = [abs(label - 1) for label in arguments["class_labels"]]
        # A strength skips steps, and a schedule of the user's own fixes their number.
        is_fixed = "strength" in self._parameters or {"sigmas", "timesteps"} & arguments.keys()
        if "num_inference_steps" in self._parameters and not is_fixed:
            changes["num_inference_steps"] = _OTHER_STEPS
        return changes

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


def _another_prompt(prompt: str) -> str:
    """The same words backwards where that differs, since some shapes follow a prompt's length."""
    backwards = " ".join(reversed(prompt.split()))
    return backwards if backwards != prompt else f"not {prompt}"

"""What every diffusers pipeline has in common as a workload."""

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from inspect import formatannotation
from typing import Any, Self

import diffusers
import torch
from diffusers.utils import BaseOutput
from PIL import Image

from ...core.contract.workload import Workload
from ...core.errors import ConfigError
from .call import (
    BATCH_ARGUMENTS,
    call_arguments,
    has_guider,
    is_modular,
    needed_pictures,
    parameters_of,
    require_taken,
)
from .embeddings import for_batch, load_embeddings
from .lora import load_lora
from .noise import portable_noise
from .offloading import home_of, offload
from .options import PipelineOptions
from .parts import find_parts, find_surroundings, modules_of
from .pictures import Size, opened_pictures, pictures_in, seeded_input, side_by_side, videos_in
from .variants import another_prompt, varied
from .weights import describe_modules, freeze

_FEW_STEPS = 4  # enough to reach a second denoiser
_MORE_WORDS = ", seen from afar in the soft light of an early morning" * 3  # past a padding to 32
_USUAL_PICTURE_SIDE = 512
_USUAL_FRAMES = 17
_SOUND_OUTPUTS = ("audios", "audio", "sound")


@dataclass
class ModularOutput(BaseOutput):  # type: ignore[misc]
    """The result of a modular pipeline, under the names that the others give theirs."""

    images: Any = None
    frames: Any = None
    audios: Any = None


class DiffusersWorkload(Workload):
    options: PipelineOptions

    def __init__(self, options: PipelineOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        self.pipeline = self.build_pipeline()
        self._is_modular = is_modular(self.pipeline)
        self._hide_progress_bars()
        if options.guidance is not None and has_guider(self.pipeline):
            self.pipeline.guider = self.pipeline.guider.new(guidance_scale=options.guidance)
        if options.lora:
            load_lora(self.pipeline, options.lora, options.lora_scale, options.fuse_lora)
        for module in modules_of(self.pipeline).values():
            freeze(module)
        if options.offload:
            offload(self.pipeline, options.offload, device)
        self.parts = find_parts(self.pipeline)
        self.step, self.surroundings = self.parts[0].name, find_surroundings(self.pipeline)
        self._parameters = parameters_of(self.pipeline)
        # Made once, so that making them is no part of a timed generation.
        self._arguments = self.arguments(other=False)
        self.pictures_across = options.batch
        self.has_prompt = "prompt" in self._parameters and not options.embeddings

    @property
    def home(self) -> torch.device:
        """Where the weights are kept."""
        return home_of(self.options, self.device)

    @abstractmethod
    def build_pipeline(self) -> Any:
        """The pipeline, at its `home` and in its dtype."""

    @abstractmethod
    def describe_weights(self) -> str:
        """Where the weights come from, in a few words."""

    def default_arguments(self) -> dict[str, Any]:
        """Arguments of the call that the options may override."""
        return {}

    def prompt_embeddings(self, arguments: dict[str, Any], other: bool) -> dict[str, torch.Tensor]:
        """What the pipeline takes in place of the texts in `arguments`, for the whole batch."""
        if not self.options.embeddings:
            return {}
        embeddings = load_embeddings(self.options.embeddings)
        require_taken("embeddings", embeddings, self.pipeline)
        for name, tensor in embeddings.items():
            if tensor.is_floating_point():
                tensor = tensor.to(self.dtype).roll(int(other), dims=-1)
            embeddings[name] = for_batch(tensor.to(self.device), name, self.options.batch)
        return embeddings

    def arguments(self, other: bool) -> dict[str, Any]:
        arguments = self.default_arguments() | call_arguments(self.options, self.pipeline)
        arguments |= self._pictures(arguments, other)
        if other:
            arguments |= self._another_request(arguments)
        if embeddings := self.prompt_embeddings(arguments, other):
            arguments |= {name: 1 for name in BATCH_ARGUMENTS if name in arguments}
            for name, tensor in embeddings.items():
                declared = formatannotation(self._parameters[name].annotation)
                arguments[name] = list(tensor) if declared.startswith("list") else tensor
                # Pipelines refuse a text beside its embedding, even their own default.
                if (text := name.removesuffix("_embeds")) != name and text in self._parameters:
                    arguments[text] = None
        return arguments

    def generate(self) -> Any:
        return self.generate_with_seed(self.options.seed)

    def generate_with_seed(self, seed: int) -> Any:
        return self._call(self._arguments, seed)

    def generate_sample(self, prompt: str | None, seed: int) -> Any:
        if prompt is None:
            return self.generate_with_seed(seed)
        return self._call(self._with(prompt=prompt).arguments(other=False), seed)

    def new_request(self, number: int, more_words: str = "") -> Callable[[], Any]:
        arguments = self._arguments
        if more_words:
            arguments = self._with(prompt=f"{self._prompt} {more_words}").arguments(other=False)
        changed = copy.copy(self)
        changed._arguments = {name: varied(name, v, number) for name, v in arguments.items()}
        return partial(changed.generate_with_seed, self.options.seed + number)

    def generate_other(self) -> Any:
        return self._generate_other(self.arguments(other=True))

    def _generate_other(self, arguments: dict[str, Any]) -> Any:
        output = self._call(arguments, self.options.seed + 1)
        self._require_size(output, arguments.get("num_frames"))
        return output

    def generate_resized(self, height: int, width: int) -> Any:
        return self._generate_briefly(height=height, width=width)

    def generate_with_longer_prompt(self) -> Any:
        return self._generate_briefly(prompt=self._prompt + _MORE_WORDS)

    def image(self, output: Any) -> Image.Image | None:
        pictures = pictures_in(output)
        return side_by_side(pictures) if pictures else None

    def frames(self, output: Any) -> list[Image.Image]:
        return [side_by_side(list(batch)) for batch in zip(*videos_in(output), strict=True)]

    def sound(self, output: Any) -> torch.Tensor | None:
        found = (getattr(output, name, None) for name in _SOUND_OUTPUTS)
        clips = next((each for each in found if each is not None), None)
        if clips is None:
            return None
        if isinstance(clips, list):
            clips = torch.stack([torch.as_tensor(clip) for clip in clips])
        waves = torch.as_tensor(clips)
        count = self.options.batch if len(waves) == self.options.batch else 1
        return waves.reshape(count, -1, waves.shape[-1])

    @contextmanager
    def reference_settings(self) -> Iterator[None]:
        """Most attention backends take only 16 bits."""
        models = modules_of(self.pipeline).values()
        processors = (getattr(each, "processor", None) for m in models for each in m.modules())
        with ExitStack() as restore:
            if hasattr(diffusers, "attention_backend"):  # from diffusers 0.35
                native = diffusers.AttentionBackendName.NATIVE
                restore.enter_context(diffusers.attention_backend(native))
                for processor in filter(None, processors):
                    if backend := getattr(processor, "_attention_backend", None):
                        restore.callback(setattr, processor, "_attention_backend", backend)
                        processor._attention_backend = native
            yield

    def describe(self) -> dict[str, Any]:
        options, facts = self.options, [self.describe_weights()]
        if options.lora:
            facts.append("a fused LoRA" if options.fuse_lora else "an unfused LoRA")
        if options.offload:
            facts.append(f"{options.offload} offloading")
        if options.embeddings:
            facts.append("prompt embeddings from a file")
        if seeded := self._seeded_pictures():
            facts.append(f"a seeded picture as {' and '.join(sorted(seeded))}")
        description = {"summary": ", ".join(facts), "class": type(self.pipeline).__name__}
        # Only a call of plain values can be written down for the user to repeat.
        if all(map(_is_plain, self._arguments.values())):
            description["call"] = self._arguments  # type: ignore[assignment]
        return description | describe_modules(modules_of(self.pipeline))

    @property
    def _prompt(self) -> str:
        prompt: str = call_arguments(self.options, self.pipeline)["prompt"]
        return prompt

    def _with(self, **options: Any) -> Self:
        changed = copy.copy(self)
        changed.options = replace(self.options, **options)
        return changed

    def _hide_progress_bars(self) -> None:
        # A modular pipeline tells only its outermost blocks, and the loop is further in.
        holders = [self.pipeline._blocks if self._is_modular else self.pipeline]
        for holder in holders:
            if hasattr(holder, "set_progress_bar_config"):
                holder.set_progress_bar_config(disable=True)
            holders += getattr(holder, "sub_blocks", {}).values()

    def _seeded_pictures(self) -> list[str]:
        given = set(self.options.call)
        # A pipeline that starts from either a picture or a video refuses both.
        given = given | {"image"} if "video" in given else given
        return [name for name in needed_pictures(self.pipeline) if name not in given]

    def _pictures(self, arguments: dict[str, Any], other: bool) -> dict[str, Any]:
        options, pictures = self.options, opened_pictures(self.options.call)
        # A modular pipeline does whichever job its inputs select.
        for name in pictures if self._is_modular else needed_pictures(self.pipeline):
            if isinstance(given := pictures.get(name), Image.Image):
                size = (options.width or given.width, options.height or given.height)
                pictures[name] = given.resize(size)
        frames = self._value(arguments, "num_frames") or _USUAL_FRAMES
        for name in self._seeded_pictures():
            pictures[name] = seeded_input(name, self._picture_size(), options.seed + other, frames)
            nets = getattr(getattr(self.pipeline, "controlnet", None), "nets", ())
            if nets and name == (
                "control_image" if "control_image" in self._parameters else "image"
            ):
                pictures[name] = [pictures[name]] * len(nets)
        return pictures

    def _picture_size(self) -> Size:
        latent = getattr(self.parts[0].module(self.pipeline).config, "sample_size", None)
        latent = latent or getattr(self.pipeline, "default_sample_size", None)
        scale = getattr(self.pipeline, "vae_scale_factor", None)
        side = latent * scale if isinstance(latent, int) and scale else _USUAL_PICTURE_SIDE
        width = self.options.width or self._value({}, "width") or side
        return width, self.options.height or self._value({}, "height") or side

    def _value(self, arguments: dict[str, Any], name: str) -> int | None:
        """The number that the call gets for this parameter, if that is known."""
        value = arguments.get(name, getattr(self._parameters.get(name), "default", None))
        return value if isinstance(value, int) else None

    def _another_request(self, arguments: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if "prompt" in arguments:
            changes["prompt"] = another_prompt(arguments["prompt"])
        if "class_labels" in arguments:
            changes["class_labels"] = [abs(label - 1) for label in arguments["class_labels"]]
        return changes

    def _generate_briefly(self, **options: Any) -> Any:
        changed = self._with(**options)
        arguments = changed.arguments(other=True)
        # A strength skips steps, and a schedule of the user's own fixes their number.
        skips = "strength" in self._parameters and {"image", "video"} & arguments.keys()
        is_fixed = skips or {"sigmas", "timesteps"} & arguments.keys()
        if "num_inference_steps" in self._parameters and not is_fixed:
            steps = self._value(arguments, "num_inference_steps") or _FEW_STEPS
            arguments["num_inference_steps"] = min(steps, _FEW_STEPS)
        return changed._generate_other(arguments)

    def _require_size(self, output: Any, frames: int | None) -> None:
        is_enlarged = re.search("Upscale|SuperResolution", type(self.pipeline).__name__)
        for width, height in () if is_enlarged else (p.size for p in pictures_in(output)):
            if self.options.width not in (None, width) or self.options.height not in (None, height):
                raise ConfigError(
                    f"the pipeline rounds this size to {width}x{height}; ask for that"
                )
        videos, stride = videos_in(output), getattr(self.pipeline, "vae_scale_factor_temporal", 1)
        if frames and videos and len(videos[0]) != frames and (frames - 1) % stride:
            made = len(videos[0])
            raise ConfigError(f"the pipeline rounds {frames} frames to {made}; ask for that")

    def _call(self, arguments: dict[str, Any], seed: int) -> Any:
        torch.manual_seed(seed)  # for a pipeline that draws without its generator
        # Some pipelines write to the lists that they are given.
        arguments = {k: list(v) if isinstance(v, list) else v for k, v in arguments.items()}
        try:
            # A new generator each time: a used one gives another image.
            with portable_noise(seed) as generator:
                seeded = {"generator": generator} if "generator" in self._parameters else {}
                output = self.pipeline(**arguments, **seeded)
        except TypeError as error:
            if "BFloat16" not in str(error):
                raise
            # Older pipelines hand their result to NumPy, which has no such type.
            raise ConfigError(
                "this pipeline cannot run in bfloat16; try --dtype float16"
            ) from error
        if not self._is_modular:
            return output
        sound = next((each for each in map(output.get, _SOUND_OUTPUTS) if each is not None), None)
        if (videos := output.get("videos")) is not None or sound is not None:
            return ModularOutput(frames=videos, audios=sound)
        return ModularOutput(images=output.get("images", output.get("latents")))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, torch.Tensor | Image.Image)

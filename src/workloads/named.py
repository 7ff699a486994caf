"""A named model as a workload, with random or pretrained weights."""

import re
from typing import Any

import torch
from torch import nn

from .. import ConfigError
from ..toolkit.pipelines.model_files import find_variant, hub_errors
from ..toolkit.pipelines.parts import possible_targets, text_components
from ..toolkit.pipelines.seeded import seeded_tensor
from ..toolkit.pipelines.workload import DiffusersWorkload
from .from_config import import_class, random_components
from .models.definition import NamedModel
from .options import NamedOptions
from .tokenizer import SeededTokenizer, SeededWordTokenizer, count_words

_TEXTS = ("prompt", "negative_prompt")


class NamedPipeline(DiffusersWorkload):
    options: NamedOptions

    def __init__(
        self, model: NamedModel, options: NamedOptions, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model = model
        super().__init__(options, device, dtype)

    def build_pipeline(self) -> Any:
        model, options = self._model, self.options
        arguments = dict(model.pipeline_config(options))
        if not options.loads_text_encoders:
            arguments |= dict.fromkeys(text_components([*model.components, *model.tokenizers]))
        changes = model.depth_config(options.depth) if options.depth else {}
        if source := options.pretrained_source:
            pipeline = self._pretrained(source, arguments)
            for name in model.denoisers if changes else ():
                _cut(getattr(pipeline, name), changes, f"depth is {options.depth}, but {source}")
        else:
            components = model.with_configs(**dict.fromkeys(model.denoisers, changes))
            tokenizers = {name: self._tokenizer(name) for name in model.tokenizers}
            built = random_components(components | tokenizers | arguments, self)
            pipeline = self._assembled(built)
        model.prepare(pipeline)
        return pipeline.to(self.home, silence_dtype_warnings=True)

    @property
    def has_random_weights(self) -> bool:  # type: ignore[override]
        return not self.options.pretrained_source

    def describe_weights(self) -> str:
        options = self.options
        facts = ["pretrained weights" if options.pretrained_source else "seeded random weights"]
        if options.depth:
            facts.append(f"depth cut to {options.depth}")
        if not (options.text_encoders or options.embeddings):
            facts.append("random embeddings in place of the text encoders")
        return ", ".join(facts)

    def default_arguments(self) -> dict[str, Any]:
        tokens = getattr(self.options, "text_tokens", None)
        return dict(self._model.call) | ({"max_sequence_length": tokens} if tokens else {})

    def arguments(self, other: bool) -> dict[str, Any]:
        arguments, batch = super().arguments(other), self.options.batch
        if self._model.needs_a_prompt_for_each_sample and arguments["prompt"] is not None:
            texts = {text: [arguments[text]] * batch for text in _TEXTS if text in arguments}
            arguments |= texts | {"num_videos_per_prompt": 1}
        return arguments

    def prompt_embeddings(self, arguments: dict[str, Any], other: bool) -> dict[str, torch.Tensor]:
        model, options = self._model, self.options
        if options.text_encoders or options.embeddings:
            return super().prompt_embeddings(arguments, other)

        def draw(name: str, *shape: int) -> torch.Tensor:
            seed = options.seed + other
            return seeded_tensor((options.batch, *shape), seed, name, self.device, self.dtype)

        config = getattr(self.pipeline, self.step).config
        longest = arguments.get("max_sequence_length", max(model.tokenizers.values()))
        texts = _TEXTS[:1] if arguments.get("true_cfg_scale") == 1 else _TEXTS
        lengths = {text: self._length(arguments.get(text), longest) for text in texts}
        if not model.mask_argument:
            return model.embeddings(draw, config, lengths)
        places = torch.arange(longest, device=self.device).repeat(options.batch, 1)
        places = places.flip(1) if model.pads_on_the_left else places
        masks = {model.mask_argument.format(text): places < lengths[text] for text in _TEXTS}
        return model.embeddings(draw, config, dict.fromkeys(_TEXTS, longest)) | masks

    def _length(self, text: str | None, longest: int) -> int:
        """How many tokens of it the denoiser would attend to."""
        template = self._model.template_tokens
        return longest if template is None else min(longest, template + count_words(text or ""))

    def _modular(self, source: str | None = None) -> Any:
        from .modular import without_components  # diffusers 0.34 has no modular pipelines

        return without_components(self._model, self.options, source)

    def _assembled(self, components: dict[str, Any]) -> Any:
        if not self._model.is_modular:
            return import_class("diffusers", self._model.pipeline)(**components)
        pipeline = self._modular()
        pipeline.register_components(
            **{k: components[k] for k in components.keys() & pipeline.component_names}
        )
        return pipeline

    def _pretrained(self, source: str, arguments: dict[str, Any]) -> Any:
        model = self._model
        names = {*model.components, *model.tokenizers} - arguments.keys()
        variant = find_variant(source, None, [name for name in names if possible_targets([name])])
        with hub_errors(source):
            if not model.is_modular:
                return import_class("diffusers", model.pipeline).from_pretrained(
                    source, torch_dtype=self.dtype, variant=variant, **arguments
                )
            pipeline = self._modular(source)
            # One at a time, since `load_components` only logs one that fails to load.
            for name in names.intersection(pipeline.pretrained_component_names):
                spec = pipeline.get_component_spec(name)
                loaded = spec.load(torch_dtype=self.dtype, variant=variant)
                pipeline.update_components(**{name: loaded})
        return pipeline

    def _tokenizer(self, name: str) -> SeededTokenizer:
        encoder = re.sub("tokenizer|processor", "text_encoder", name)
        config: Any = self._model.components[encoder].config
        vocabulary = config.get("text_config", config)["vocab_size"]
        kind = SeededTokenizer if self._model.template_tokens is None else SeededWordTokenizer
        return kind(vocabulary, self._model.tokenizers[name], self.options.seed)


def _cut(denoiser: Any, changes: Any, refusal: str) -> None:
    """Remove the blocks that a denoiser with these changes to its config would not have."""
    with torch.device("meta"):
        shallow = type(denoiser).from_config(denoiser.config, **changes)
    for name, wanted in shallow.named_modules():
        if not isinstance(wanted, nn.ModuleList):
            continue
        blocks = denoiser.get_submodule(name)
        if len(blocks) < len(wanted):
            raise ConfigError(f"{refusal} has only {len(blocks)} layers in {name}")
        # Blocks unlike the first take skip connections from the first ones, or end the text's
        # stream, so keep the last ones.
        if len(blocks) > len(wanted):
            last = sum(each.state_dict().keys() != blocks[0].state_dict().keys() for each in wanted)
            del blocks[len(wanted) - last : len(blocks) - last]
    denoiser.register_to_config(**changes)

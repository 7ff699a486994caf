"""A named model as a workload, with random or pretrained weights."""

from typing import Any

import torch
from torch import nn

from .. import ConfigError
from ..toolkit.pipelines.model_files import find_variant, hub_errors
from ..toolkit.pipelines.parts import text_components
from ..toolkit.pipelines.seeded import seeded_tensor
from ..toolkit.pipelines.workload import DiffusersWorkload
from .from_config import import_class, random_pipeline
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
        pipeline_class = import_class("diffusers", model.pipeline)
        arguments = dict(model.pipeline_config(options))
        if not options.loads_text_encoders:
            arguments |= dict.fromkeys(text_components([*model.components, *model.tokenizers]))
        changes = model.depth_config(options.depth) if options.depth else {}
        if source := options.pretrained_source:
            variant = find_variant(
                source, None, model.components.keys() - {"scheduler", *arguments}
            )
            with hub_errors(source):
                pipeline = pipeline_class.from_pretrained(
                    source, torch_dtype=self.dtype, variant=variant, **arguments
                )
            for name in model.denoisers if changes else ():
                _cut(getattr(pipeline, name), changes, f"depth is {options.depth}, but {source}")
            return pipeline.to(self.home, silence_dtype_warnings=True)
        components = model.with_configs(**dict.fromkeys(model.denoisers, changes))
        tokenizers = {name: self._tokenizer(name) for name in model.tokenizers}
        arguments = components | tokenizers | arguments
        return random_pipeline(pipeline_class, arguments, self)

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

    def prompt_embeddings(self, arguments: dict[str, Any], other: bool) -> dict[str, torch.Tensor]:
        options = self.options
        if options.text_encoders or options.embeddings:
            return super().prompt_embeddings(arguments, other)

        def draw(name: str, *shape: int) -> torch.Tensor:
            seed = options.seed + other
            return seeded_tensor((options.batch, *shape), seed, name, self.device, self.dtype)

        config = getattr(self.pipeline, self.step).config
        lengths = {text: self._length(arguments, text) for text in _TEXTS}
        return self._model.embeddings(draw, config, lengths)

    def _length(self, arguments: dict[str, Any], text: str) -> int:
        """How many tokens of this text the denoiser would get from the encoder."""
        longest: int = arguments.get("max_sequence_length", max(self._model.tokenizers.values()))
        if (template := self._model.template_tokens) is None:
            return longest
        return min(longest, template + count_words(arguments.get(text) or ""))

    def _tokenizer(self, name: str) -> SeededTokenizer:
        config: Any = self._model.components[name.replace("tokenizer", "text_encoder")].config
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
        # Blocks unlike the first take skip connections from the first ones, so keep the last ones.
        last = sum(block.state_dict().keys() != wanted[0].state_dict().keys() for block in wanted)
        if len(blocks) > len(wanted):
            del blocks[len(wanted) - last : len(blocks) - last]
    denoiser.register_to_config(**changes)

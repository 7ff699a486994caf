"""Any diffusers pipeline or transformers model, from the Hub or a folder."""

from typing import Any

import diffusers
import torch

from .. import ConfigError, Workload
from . import forward_pass
from .checks import check_call, read_model_index
from .from_config import random_pipeline
from .options import HubOptions
from .parts import possible_targets, text_components
from .pipeline import DiffusersWorkload


def load(options: HubOptions, device: torch.device, dtype: torch.dtype) -> Workload:
    is_pipeline = read_model_index(options.source, options.revision, may_be_a_model=True)
    return (HubPipeline if is_pipeline else forward_pass.ForwardPass)(options, device, dtype)


class HubPipeline(DiffusersWorkload):
    options: HubOptions

    def build_pipeline(self) -> Any:
        options = self.options
        index = read_model_index(options.source, options.revision)
        left_out = text_components(index) if options.embeddings else []
        if options.weights == "random":
            return random_pipeline(options, index, left_out, self.device, self.dtype)
        return diffusers.DiffusionPipeline.from_pretrained(
            options.source,
            torch_dtype=self.dtype,
            revision=options.revision,
            variant=options.variant,
            trust_remote_code=options.trust_remote_code,
            **dict.fromkeys(left_out),
        ).to(self.device)

    def describe_weights(self) -> str:
        tokenizers = (
            getattr(part, "name_or_path", "") for part in self.pipeline.components.values()
        )
        return self.options.weights_summary + ", a byte tokenizer" * ("bytes" in tokenizers)


def check(options: HubOptions) -> list[str]:
    index = read_model_index(options.source, options.revision, may_be_a_model=True)
    if not index:
        return forward_pass.check(options)
    if options.text_tokens:
        raise ConfigError("text_tokens is for transformers models; set call.max_sequence_length")
    class_name = index["_class_name"]
    pipeline_class = getattr(diffusers, class_name, None) if isinstance(class_name, str) else None
    if pipeline_class is not None:
        check_call(options, pipeline_class)
    elif options.weights == "random":
        raise ConfigError(f"random weights need a pipeline of diffusers, and {class_name} is none")
    elif not options.trust_remote_code:
        raise ConfigError(
            f"{options.source} needs {class_name}, which is not in diffusers "
            f"{diffusers.__version__}. If it brings its own code and you trust that, "
            "set workload.trust_remote_code = true"
        )
    components = {name for name, entry in index.items() if isinstance(entry, list) and any(entry)}
    components -= set(text_components(index) if options.embeddings else ())
    return possible_targets(components)

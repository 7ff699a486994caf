"""Any diffusers pipeline or transformers model, from the Hub or a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from .. import ConfigError, Workload
from ..toolkit.pipelines.model_files import (
    configuration_folder,
    find_variant,
    hub_errors,
    read_model_index,
)
from ..toolkit.pipelines.options import CHECKPOINT_SUFFIXES
from ..toolkit.pipelines.parts import possible_targets, text_components
from ..toolkit.pipelines.workload import DiffusersWorkload
from . import forward_pass
from .checks import check_call, check_lora
from .from_config import random_components, random_pipeline
from .models.definition import Component
from .options import HubOptions

Index = Mapping[str, Any]


def load(options: HubOptions, device: torch.device, dtype: torch.dtype) -> Workload:
    is_pipeline = read_model_index(options.source, options.revision, may_be_a_model=True)
    return (HubPipeline if is_pipeline else forward_pass.ForwardPass)(options, device, dtype)


class HubPipeline(DiffusersWorkload):
    options: HubOptions
    _variant: str | None = None

    def build_pipeline(self) -> Any:
        options = self.options
        index = read_model_index(options.source, options.revision)
        if _is_modular(index):
            return self._modular(index).to(self.home)
        if options.weights == "random":
            return self._random(index)
        self._variant = _variant(options, index)
        with hub_errors(options.source):
            return diffusers.DiffusionPipeline.from_pretrained(
                options.source,
                torch_dtype=self.dtype,
                revision=options.revision,
                variant=self._variant,
                trust_remote_code=options.trust_remote_code,
                **dict.fromkeys(_left_out(options, index)),
            ).to(self.home, silence_dtype_warnings=True)

    @property
    def has_random_weights(self) -> bool:  # type: ignore[override]
        return self.options.weights == "random"

    def describe_weights(self) -> str:
        facts = [self.options.weights_summary]
        if self._variant:
            facts.append(f"variant {self._variant}")
        components = self.pipeline.components.values()
        if any(getattr(each, "name_or_path", "") == "bytes" for each in components):
            facts.append("a byte tokenizer")
        return ", ".join(facts)

    def _random(self, index: Index) -> Any:
        options = self.options
        folder = configuration_folder(options.source, options.revision)
        arguments = {
            name: None if isinstance(entry, list) else entry
            for name, entry in index.items()
            if not name.startswith("_")
        }
        for name in _components(options, index):
            library, class_name = index[name]
            is_at_the_top = not (folder / name).is_dir() and "Tokenizer" not in class_name
            place = folder if is_at_the_top else folder / name
            arguments[name] = Component(library, class_name, place)
        pipeline_class = getattr(diffusers, index["_class_name"])
        return random_pipeline(pipeline_class, arguments, self)

    def _modular(self, index: Index) -> Any:
        """One component at a time, since `load_components` only logs one that fails to load."""
        options, components = self.options, {}
        pipeline = _without_components(options)
        for name, spec in _specs(options, index, pipeline).items():
            source = spec.pretrained_model_name_or_path
            if options.weights == "random":
                folder = configuration_folder(source, spec.revision) / (spec.subfolder or "")
                library, class_name = index[name][2]["type_hint"]
                components[name] = Component(library, class_name, folder)
                continue
            variant = _variant_of(options, spec)
            self._variant = self._variant or variant
            with hub_errors(source):
                components[name] = spec.load(torch_dtype=self.dtype, variant=variant)
        built = random_components(components, self)
        pipeline.update_components(**built)
        return pipeline


def check(options: HubOptions) -> list[str]:
    index = read_model_index(options.source, options.revision, may_be_a_model=True)
    if not index:
        return forward_pass.check(options)
    if options.text_tokens:
        raise ConfigError("text_tokens is for transformers models; set call.max_sequence_length")
    class_name = index["_class_name"]
    pipeline_class = getattr(diffusers, class_name, None) if isinstance(class_name, str) else None
    if pipeline_class is None:
        _require_remote_code_allowed(options, class_name)
        check_lora(options)
    elif _is_modular(index):
        pipeline = _without_components(options)
        check_call(options, pipeline)
        specs = _specs(options, index, pipeline)
        for spec in specs.values() if options.weights != "random" else ():
            _variant_of(options, spec)
        return possible_targets(specs)
    else:
        check_call(options, pipeline_class)
    if options.weights == "random":
        configuration_folder(options.source, options.revision)
    else:
        _variant(options, index)
    return possible_targets(_components(options, index))


def _require_remote_code_allowed(options: HubOptions, class_name: Any) -> None:
    if options.weights == "random":
        raise ConfigError(f"random weights need a pipeline of diffusers, and {class_name} is none")
    if not options.trust_remote_code:
        raise ConfigError(
            f"{options.source} needs {class_name}, which is not in diffusers "
            f"{diffusers.__version__}. If it brings its own code and you trust that, "
            "set workload.trust_remote_code = true"
        )


def _left_out(options: HubOptions, index: Index) -> list[str]:
    # With random weights, a safety checker would black out images at random.
    unsafe = ["safety_checker"] if options.weights == "random" else []
    return unsafe + (text_components(index) if options.embeddings else [])


def _components(options: HubOptions, index: Index) -> list[str]:
    """The names of those that are loaded."""
    return [
        name
        for name, entry in index.items()
        if isinstance(entry, list)
        and all(entry)
        and not name.startswith("_")
        and name not in _left_out(options, index)
    ]


def _variant(options: HubOptions, index: Index) -> str | None:
    models = [name for name in _components(options, index) if possible_targets([name])]
    return find_variant(options.source, options.revision, models, options.variant)


def _is_modular(index: Index) -> bool:
    return "_blocks_class_name" in index or "Modular" in str(index["_class_name"])


def _without_components(options: HubOptions) -> Any:
    """A modular pipeline that knows its inputs, and where its components are."""
    with hub_errors(options.source):
        return diffusers.ModularPipeline.from_pretrained(
            options.source, revision=options.revision, trust_remote_code=options.trust_remote_code
        )


def _specs(options: HubOptions, index: Index, pipeline: Any) -> dict[str, Any]:
    """Where each component of a modular pipeline is, which may be in another repository."""
    specs = {}
    for name in pipeline.pretrained_component_names:
        spec = pipeline.get_component_spec(name)
        source = spec.pretrained_model_name_or_path
        if not source or name not in index or name in _left_out(options, index):
            continue
        if source == options.source and options.revision:
            spec.revision = options.revision
        # An index names the place where it was saved, even in a copy that has no weights.
        is_here = spec.subfolder and Path(options.source, spec.subfolder).is_dir()
        is_gone = Path(source).is_absolute() and not Path(source).exists()
        if is_here and (options.weights == "random" or is_gone):
            spec.pretrained_model_name_or_path = options.source
        specs[name] = spec
    return specs


def _variant_of(options: HubOptions, spec: Any) -> str | None:
    source = spec.pretrained_model_name_or_path
    if not possible_targets([spec.name]) or source.endswith(CHECKPOINT_SUFFIXES):
        return None
    asked = options.variant or spec.variant
    return find_variant(source, spec.revision, [spec.subfolder or "."], asked)

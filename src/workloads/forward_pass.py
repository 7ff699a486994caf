"""A transformers model, as one forward pass on seeded inputs."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
import transformers

from .. import Call, ConfigError
from ..toolkit.pipelines.declared import as_declared
from ..toolkit.pipelines.model_files import find_variant, hub_errors
from ..toolkit.pipelines.seeded import made_on, seed_weights, seeded_tensor
from ..toolkit.pipelines.weights import cast_as_loaded
from .module import ModuleWorkload
from .options import HubOptions

_USUAL_TOKENS = 128
_USUAL_PICTURE_SIDE = 224
_DECODER_TOKENS = 32
_AUDIO_SAMPLES = 5 * 16_000
_OF_PIPELINES = ("steps", "prompt", "guidance", "embeddings", "lora")


class ForwardPass(ModuleWorkload):
    options: HubOptions

    def __init__(self, options: HubOptions, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(options, device, dtype)
        self._config = _configuration(options)
        self._class = _model_class(self._config)
        if options.weights == "random":
            with made_on(device, dtype):
                from_config = getattr(self._class, "from_config", self._class)
                model = from_config(self._config)
            seed_weights(model, options.seed, "model")
            cast_as_loaded(model, dtype)
        else:
            variant = _variant(options)
            with hub_errors(options.source):
                model = self._class.from_pretrained(
                    options.source, dtype=dtype, variant=variant, **_hub_arguments(options)
                ).to(device)
        self._class = type(model)
        self.adopt(model, self._inputs(0), self._inputs(1), options.weights_summary)

    def generate_resized(self, height: int, width: int) -> Any:
        return self.run(self._inputs(1, height, width))

    def _inputs(self, turn: int, height: int | None = None, width: int | None = None) -> Call:
        options, config = self.options, self._config
        height, width = height or options.height, width or options.width
        kind, takes = self._class.main_input_name, inspect.signature(self._class.forward).parameters
        _require_fitting(kind, bool(height or width), bool(options.text_tokens))

        def draw(*shape: int, dtype: torch.dtype = self.dtype) -> torch.Tensor:
            seed = options.seed + turn
            return seeded_tensor((options.batch, *shape), seed, kind, self.device, dtype)

        def tokens(count: int) -> torch.Tensor:
            vocabulary = config.get_text_config().vocab_size
            return (draw(count, dtype=torch.float32) * 2**20).long().remainder(vocabulary)

        side = getattr(config, "image_size", None)
        side = side if isinstance(side, int) else _USUAL_PICTURE_SIDE
        longest = getattr(config, "max_position_embeddings", None) or _USUAL_TOKENS
        makers: dict[str, Callable[[], torch.Tensor]] = {
            "input_ids": lambda: tokens(options.text_tokens or min(_USUAL_TOKENS, longest)),
            "pixel_values": lambda: draw(
                getattr(config, "num_channels", 3), height or side, width or side
            ),
            "input_features": lambda: draw(config.num_mel_bins, 2 * config.max_source_positions),
            "input_values": lambda: draw(_AUDIO_SAMPLES),
        }
        if kind not in makers:
            raise ConfigError(f"no {kind} can be made up; give them in a function of your own")
        inputs: dict[str, Any] = {kind: makers[kind]()}
        if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
            inputs["decoder_input_ids"] = tokens(_DECODER_TOKENS)
        if "use_cache" in takes:
            inputs["use_cache"] = False
        return Call((), inputs | as_declared(options.call, takes))


def check(options: HubOptions) -> list[str]:
    for field in fields(options):
        if field.name in _OF_PIPELINES and getattr(options, field.name) is not None:
            raise ConfigError(f"a transformers model runs one forward pass; leave {field.name} out")
    if options.weights != "random":
        _variant(options)
    model_class = _model_class(_configuration(options))
    if "num_frames" in options.call:
        raise ConfigError("a transformers model runs one forward pass; leave frames out")
    if kind := getattr(model_class, "main_input_name", None):
        _require_fitting(kind, bool(options.height or options.width), bool(options.text_tokens))
    return [part.name for part in ForwardPass.parts]


def _require_fitting(kind: str, has_size: bool, has_tokens: bool) -> None:
    if has_size and kind != "pixel_values":
        raise ConfigError(f"this model takes {kind}, which have no height or width")
    if has_tokens and kind != "input_ids":
        raise ConfigError(f"this model takes {kind}; leave text_tokens out")


def _variant(options: HubOptions) -> str | None:
    return find_variant(options.source, options.revision, ["."], options.variant)


def _hub_arguments(options: HubOptions) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _configuration(options: HubOptions) -> Any:
    return transformers.AutoConfig.from_pretrained(options.source, **_hub_arguments(options))


def _model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, so that its head runs too."""
    names = getattr(config, "architectures", None) or [""]
    return getattr(transformers, names[0], transformers.AutoModel)

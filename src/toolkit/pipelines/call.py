"""Turn a workload's options into the arguments of a pipeline's call.

`pipeline` is a pipeline or its class. Only an instance of a modular pipeline knows its inputs.
"""

import re
from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

from ...core.errors import ConfigError
from ..options import unknown
from .declared import as_declared
from .options import ARGUMENT_OF_OPTION, DEFAULT_PROMPT, PipelineOptions

BATCH_ARGUMENTS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")

# Most pipelines declare their pictures as optional. Those of these names exist to be given one.
_NEEDED_BY = {
    "image": "Img2Img|ImageTo|Image2Video|I2[IV]|Inpaint|Pix2Pix|Upscale|SuperResolution|Control"
    "|Kontext|Edit|Fill|Depth2Img|Layered|Adapter|Refiner|VideoToWorld",
    "images": "Edit",
    "mask_image": "Inpaint|Fill",
    "control_image": "Control",
    "control_mask": "Inpaint",
    "video": "VideoToVideo|Edit",
    "control_video": "Control",
}


def is_modular(pipeline: Any) -> bool:
    return not isinstance(pipeline, type) and hasattr(pipeline, "update_components")


def parameters_of(pipeline: Any) -> dict[str, Parameter]:
    """Without `**kwargs`, in which a misspelt argument would vanish without a word."""
    if not is_modular(pipeline):
        _, *parameters = signature(_class_of(pipeline).__call__).parameters.values()
        return {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
    return {
        each.name: Parameter(
            each.name,
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if each.required and each.default is None else each.default,
            annotation=each.type_hint or Parameter.empty,
        )
        for each in pipeline.blocks.inputs
        if each.name
    }


def needed_pictures(pipeline: Any) -> list[str]:
    """The picture and video arguments without which the pipeline would not do its job."""
    parameters, class_name = parameters_of(pipeline), _class_of(pipeline).__name__
    if is_modular(pipeline):
        class_name += type(pipeline.blocks).__name__
    return [
        name
        for name, classes in _NEEDED_BY.items()
        if name in parameters
        and (re.search(classes, class_name) or parameters[name].default is Parameter.empty)
    ]


def call_arguments(options: PipelineOptions, pipeline: Any) -> dict[str, Any]:
    """Plain values only: files are still paths. An option that cannot be passed is an error."""
    parameters, pictures = parameters_of(pipeline), needed_pictures(pipeline)
    arguments: dict[str, Any] = {"prompt": DEFAULT_PROMPT} if "prompt" in parameters else {}
    for option, argument in ARGUMENT_OF_OPTION.items():
        if (value := getattr(options, option, None)) is None:
            continue
        if option == "guidance":
            arguments |= _guidance(value, pipeline, options.call)
        elif argument in parameters:
            arguments[argument] = value
        elif not (pictures and option in ("height", "width")):  # then the picture has that size
            raise ConfigError(f"this pipeline takes no {argument}; leave {option} out")
    # A modular pipeline may list `batch_size`, which one of its blocks works out from the others.
    batch_names = BATCH_ARGUMENTS[1:] if is_modular(pipeline) else BATCH_ARGUMENTS
    if batch_name := next((name for name in batch_names if name in parameters), None):
        arguments[batch_name] = options.batch
    elif "class_labels" in parameters:
        arguments["class_labels"] = [0] * options.batch
    elif options.batch != 1:
        raise ConfigError("this pipeline takes no batch size; leave batch out")
    # Left to their defaults, these make a pipeline run a size of its own choosing.
    exact_size: dict[str, Any] = {"use_resolution_binning": False}
    if options.height and options.width:
        exact_size |= {"max_area": options.height * options.width, "_auto_resize": False}
    arguments |= {name: value for name, value in exact_size.items() if name in parameters}
    if "num_frames" in options.call and "num_frames" not in parameters:
        raise ConfigError("this pipeline takes no num_frames; leave frames out")
    require_taken("call", options.call, pipeline)
    return arguments | as_declared(options.call, parameters)


def has_guider(pipeline: Any) -> bool:
    """Whether guidance is a setting of a component, as in most modular pipelines."""
    if isinstance(pipeline, type):
        is_there = "guider" in signature(pipeline).parameters
    else:
        is_there = getattr(pipeline, "guider", None) is not None
    return is_there and "guidance_scale" not in parameters_of(pipeline)


def require_taken(where: str, arguments: Mapping[str, Any], pipeline: Any) -> None:
    names = parameters_of(pipeline).keys()
    for name in arguments:
        if name not in names:
            problem = unknown(f"argument of {_class_of(pipeline).__name__}", name, names)
            raise ConfigError(f"{where}: {problem}")


def _guidance(scale: float, pipeline: Any, call: Mapping[str, Any]) -> dict[str, Any]:
    parameters = parameters_of(pipeline)
    embedded = parameters.get("guidance_scale")
    # Qwen-Image ignores `guidance_scale`, and guides only if it has a negative prompt.
    if "true_cfg_scale" in parameters and (embedded is None or embedded.default is None):
        if "true_cfg_scale" in call:
            raise ConfigError("call.true_cfg_scale: set workload.guidance")
        return {"true_cfg_scale": scale} | ({"negative_prompt": " "} if scale > 1 else {})
    if embedded is None and not has_guider(pipeline):
        raise ConfigError("this pipeline takes no guidance_scale; leave guidance out")
    return {"guidance_scale": scale} if embedded else {}


def _class_of(pipeline: Any) -> type:
    return pipeline if isinstance(pipeline, type) else type(pipeline)

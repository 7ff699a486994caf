"""Turn a workload's options into the arguments of a pipeline's call."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from .. import ConfigError
from ..core.errors import unknown
from .declared import as_declared
from .options import ARGUMENT_OF_OPTION, DEFAULT_PROMPT, PipelineOptions

BATCH_ARGUMENTS = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")

# These declare `image=None` and fail without one. In other pipelines a picture is a real choice.
_STARTS_FROM_A_PICTURE = re.compile(r"Img2Img|ImageTo|I2V|Inpaint|Pix2Pix|Upscale|ControlNet")
_PICTURES = ("image", "mask_image", "control_image")


def parameters_of(pipeline_class: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline_class.__call__).parameters


def needed_pictures(pipeline_class: type) -> list[str]:
    """The picture arguments that the pipeline cannot run without."""
    parameters = parameters_of(pipeline_class)
    is_conditioned = _STARTS_FROM_A_PICTURE.search(pipeline_class.__name__)
    may_take_control = "ControlNet" not in pipeline_class.__name__
    return [
        name
        for name in _PICTURES
        if name in parameters
        and (is_conditioned or parameters[name].default is inspect.Parameter.empty)
        and not (name == "control_image" and may_take_control)
    ]


def call_arguments(options: PipelineOptions, pipeline_class: type) -> dict[str, Any]:
    """Plain values only: files are still paths. An option that cannot be passed is an error."""
    parameters, pictures = parameters_of(pipeline_class), needed_pictures(pipeline_class)
    arguments: dict[str, Any] = {"prompt": DEFAULT_PROMPT} if "prompt" in parameters else {}
    for option, argument in ARGUMENT_OF_OPTION.items():
        if (value := getattr(options, option)) is None:
            continue
        if argument in parameters:
            arguments[argument] = value
        elif not (pictures and option in ("height", "width")):  # then the picture has that size
            raise ConfigError(f"this pipeline takes no {argument}; leave {option} out")
    if batch_name := next((name for name in BATCH_ARGUMENTS if name in parameters), None):
        arguments[batch_name] = options.batch
    elif "class_labels" in parameters:
        arguments["class_labels"] = [0] * options.batch
    elif options.batch != 1:
        raise ConfigError("this pipeline takes no batch size; leave batch out")
    if "use_resolution_binning" in parameters:
        arguments["use_resolution_binning"] = False  # or it runs a size of its own choosing
    require_taken("call", options.call, pipeline_class)
    return arguments | as_declared(options.call, parameters)


def require_taken(where: str, arguments: Mapping[str, Any], pipeline_class: type) -> None:
    """Many pipelines have `**kwargs`, and would drop a misspelt argument without a word."""
    parameters = parameters_of(pipeline_class).values()
    names = {p.name for p in parameters if p.kind is not p.VAR_KEYWORD} - {"self"}
    for name in arguments:
        if name not in names:
            problem = unknown(f"argument of {pipeline_class.__name__}", name, names)
            raise ConfigError(f"{where}: {problem}")

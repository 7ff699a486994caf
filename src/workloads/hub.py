"""Any diffusers pipeline, from the Hub or a folder."""

import inspect
from typing import Any

import diffusers

from .. import ConfigError
from .checks import read_model_index
from .options import HubOptions
from .parts import find_parts
from .pipeline import DiffusersWorkload, call_arguments


class HubPipeline(DiffusersWorkload):
    options: HubOptions

    def build_pipeline(self) -> Any:
        options = self.options
        return diffusers.DiffusionPipeline.from_pretrained(
            options.source,
            torch_dtype=self.dtype,
            revision=options.revision,
            variant=options.variant,
            trust_remote_code=options.trust_remote_code,
        ).to(self.device)

    def describe_weights(self) -> str:
        return "pretrained weights"


def check(options: HubOptions) -> list[str]:
    index = read_model_index(options.source, options.revision)
    class_name = index["_class_name"]
    pipeline_class = getattr(diffusers, class_name, None) if isinstance(class_name, str) else None
    if pipeline_class is not None:
        call_arguments(options, inspect.signature(pipeline_class.__call__).parameters)
    elif not options.trust_remote_code:
        raise ConfigError(
            f"{options.source} needs {class_name}, which is not in diffusers "
            f"{diffusers.__version__}. If it brings its own code and you trust that, "
            "set workload.trust_remote_code = true"
        )
    components = [name for name, entry in index.items() if isinstance(entry, list) and any(entry)]
    return [part.name for part in find_parts(components)]

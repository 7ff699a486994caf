"""The options that every pipeline takes. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from ...core.contract.workload import WorkloadOptions
from ..options import STORED_IF_SET, require_choice, require_positive

DEFAULT_PROMPT = "A lighthouse on a cliff at dawn, waves breaking below"
ARGUMENT_OF_OPTION = {
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "prompt": "prompt",
}
CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt", ".gguf", ".pt", ".pth", ".bin")
SINGLE_FILE_ADVICE = (
    "Load it with from_single_file in a function of your own, and give file.py:function as the "
    "workload; or save it as a folder with save_pretrained"
)
_OPTION_OF_ARGUMENT = {argument: option for option, argument in ARGUMENT_OF_OPTION.items()} | {
    "generator": "seed",
    "batch_size": "batch",
    "num_images_per_prompt": "batch",
    "num_videos_per_prompt": "batch",
}


@dataclass(frozen=True, kw_only=True)
class PipelineOptions(WorkloadOptions):
    """An option left unset is left to the pipeline."""

    height: int | None = None
    width: int | None = None
    steps: int | None = None
    batch: int = 1
    prompt: str | None = None
    guidance: float | None = None
    call: dict[str, Any] = field(default_factory=dict)
    embeddings: str | dict[str, str] | None = None
    lora: str | None = None
    lora_scale: float = 1.0
    fuse_lora: bool = False
    offload: str | None = field(default=None, metadata=STORED_IF_SET)

    def __post_init__(self) -> None:
        require_positive(self, "height", "width", "steps", "batch")
        require_choice("offload", self.offload, ("model", "group"))
        if not 0 <= self.seed < 2**62:
            raise ValueError(f"seed must be from 0 to 2^62, got {self.seed}")
        # These are parameters of the result, which must say what really ran.
        for argument in self.call.keys() & _OPTION_OF_ARGUMENT:
            if (option := _OPTION_OF_ARGUMENT[argument]) in vars(self):
                raise ValueError(f"call.{argument}: set workload.{option}")
        if not self.lora and (self.fuse_lora or self.lora_scale != 1):
            raise ValueError("fuse_lora and lora_scale need a lora")

"""What `fast-pipeline` and the fused backends both do to a pipeline, beside its targets."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ... import Target
from .pictures import convert_on_device


def speed_up_surroundings(pipeline: Any, targets: Sequence[Target]) -> None:
    """An encoder that is a target is left to the compiler. The first target gets the notes."""
    notes = targets[0].notes.setdefault("pipeline", {})
    notes |= dict.fromkeys(convert_on_device(pipeline), "on the device")
    if find_spec("transformers"):
        from .prompts import encode_only_what_is_read

        encode_only_what_is_read(pipeline, [target.module for target in targets], notes)

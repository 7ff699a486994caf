"""Say which of our kernels a target does without, and why."""

from collections.abc import Mapping

from .. import Target
from ..kernels.hopper import FailedCheck


def note_unused(target: Target, obstacles: Mapping[str, str | None]) -> None:
    """`obstacles` are by the kernel's name."""
    for name, obstacle in obstacles.items():
        if obstacle:
            target.notes[name] = f"not used, since it {obstacle}"
        if isinstance(obstacle, FailedCheck):
            target.warnings.append(f"our {name} kernel {obstacle}, so a slower one runs instead")

"""What a run tells its caller while it works."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Progress:
    """One of: a `message` for the user, a `phase` that a backend entered, or its final `status`."""

    backend: str | None = None
    message: str | None = None
    phase: str | None = None
    status: str | None = None
    repeat: int = 1
    repeats: int = 1


OnProgress = Callable[[Progress], None]

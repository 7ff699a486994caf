"""What a run tells its caller while it works."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Progress:
    """One of: a `message` for the user, a `phase` that a backend entered, or its final `status`."""

    backend: str | None = None
    message: str | None = None
    phase: str | None = None
    status: str | None = None
    repeat: int = 1
    repeats: int = 1
    done: int = field(default=0, compare=False)
    """Workers that have ended."""
    total: int | None = field(default=None, compare=False)
    """All that the run will have. A search does not know."""
    left_s: float | None = field(default=None, compare=False)
    """A rough estimate, once a worker has ended. For a search, what is left of its budget."""


OnProgress = Callable[[Progress], None]

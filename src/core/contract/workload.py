"""The base class of a workload."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


@dataclass(frozen=True)
class Part:
    """Where a target is found. A path, not a module, because backends may replace modules."""

    name: str
    path: str
    """Dotted attributes from `Workload.pipeline` to the module. Empty for the pipeline itself."""
    method: str = "forward"
    default: bool = True
    """Whether backends compile it unasked. They also do if it runs between two steps."""

    def module(self, pipeline: Any) -> Any:
        return reduce(getattr, filter(None, self.path.split(".")), pipeline)


@dataclass(frozen=True, kw_only=True)
class WorkloadOptions:
    """Options of every workload. Subclass it to add more; raise ValueError in `__post_init__`."""

    seed: int = 0


class Workload(ABC):
    """A model and a way to run it. The constructor builds it and sets the three attributes."""

    pipeline: Any
    """The object that holds the modules, and that `Backend.compile_pipeline` is given."""
    parts: Sequence[Part]
    step: str
    """The name of the part whose call is a step."""

    surroundings: Sequence[Part] = ()
    """Methods that run before or after the targets, such as one that encodes the prompt. They are
    timed and checked, but are no targets, and need not belong to a module."""
    has_prompt = False
    """Whether it takes a text whose length may change the targets' shapes."""
    has_random_weights = False
    """Its pictures are then noise, and neither their quality nor a cache's gain means anything."""
    pictures_across = 1
    """How many stand side by side in its `image` and `frames`. Each is judged on its own."""
    is_pipeline: ClassVar[bool] = True
    """False when `generate` is just one step, so that there is no generation to time."""

    def __init__(self, options: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.options = options
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def generate(self) -> Any:
        """Run the whole workload, on the same inputs every time."""

    @abstractmethod
    def generate_other(self) -> Any:
        """Run it on other inputs of the same shapes, best with the same schedule.

        Backends never see these inputs before their accuracy is checked on them.
        """

    def generate_with_seed(self, seed: int) -> Any:
        """As `generate`, from other noise, so that no timed generation repeats an earlier one."""
        return self.generate()

    def generate_sample(self, prompt: str | None, seed: int) -> Any:
        """A whole generation, to judge quality by. There is a prompt only if `has_prompt`."""
        return self.generate_with_seed(seed)

    def new_request(self, number: int, more_words: str = "") -> Callable[[], Any]:
        """Prepare a whole generation with the shapes of `generate`, and each number's own inputs.

        Give it a prompt of its own too, or a backend could gain by remembering the last one.
        With `more_words`, which only a workload that `has_prompt` gets, that prompt is longer.
        """
        seed = self.options.seed + number
        if more_words:
            return partial(self.generate_sample, more_words, seed)
        return partial(self.generate_with_seed, seed)

    def generate_resized(self, height: int, width: int) -> Any:
        """Run it, as briefly as possible, at another resolution. For a `resizable` spec."""
        raise NotImplementedError(f"{type(self).__name__} does not define generate_resized()")

    def generate_with_longer_prompt(self) -> Any:
        """Run it, as briefly as possible, on a prompt of another length. For `has_prompt`."""
        raise NotImplementedError(
            f"{type(self).__name__} does not define generate_with_longer_prompt()"
        )

    def image(self, output: Any) -> Image | None:
        """A picture of what `generate` returned."""
        return None

    def frames(self, output: Any) -> Sequence[Image]:
        """Every frame of the video that `generate` returned, if it is one."""
        return ()

    def sound(self, output: Any) -> torch.Tensor | None:
        """The sound that `generate` returned, as `[clips, channels, samples]`."""
        return None

    def reference_settings(self) -> AbstractContextManager[object]:
        """Held while a part runs in float32. Switch off here any kernel that needs 16 bits."""
        return nullcontext()

    def describe(self) -> dict[str, Any]:
        """JSON values to store with the result. A `summary` among them is shown with the table."""
        return {}


def overrides(workload: Workload, *methods: str) -> bool:
    """Whether it defines any of these itself."""
    return any(getattr(type(workload), name) is not getattr(Workload, name) for name in methods)

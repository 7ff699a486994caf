"""The base class of a backend, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

if TYPE_CHECKING:
    import torch

TargetChoice = Literal["default", "all"] | list[str]

ChangeKind = Literal[
    "weights", "storage", "settings", "training", "layers", "hooks", "code", "autocast", "gradients"
]
"""What a user may change after `optimize`. `weights` are values written in place, and `storage` is
a weight that was moved, cast or replaced."""
ALL_CHANGES: frozenset[ChangeKind] = frozenset(get_args(ChangeKind))
FOLLOWED_BY_DYNAMO = ALL_CHANGES - {"weights", "hooks", "code"}
"""Its own guards miss the rest, since the compiler behind it may have copied the weights."""


class Call(NamedTuple):
    """The arguments of one call: `target.forward(*call.args, **call.kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def attribute_of(module: Any, method: str) -> str:
    """Where a method's own code stands. Offloading wraps `forward` anew after each generation."""
    return "_old_forward" if method == "forward" and "_old_forward" in vars(module) else method


@dataclass
class Target:
    """One compilable part of a workload."""

    name: str
    module: torch.nn.Module
    method: str
    forward: Callable[..., Any]
    """The uncompiled `module.<method>`."""
    calls: list[Call]
    """Examples from a real run: the first of each shape, then the last of the run.

    Under `optimize` with no example it is empty, and reading from it asks the user for one.
    """
    device: torch.device
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON values that the backend wants stored with this target's figures."""
    warnings: list[str] = field(default_factory=list)
    """What the user should know, such as a kernel that was left out. The table shows them."""
    graphs: int = 0
    """How many graphs the backend compiled for it without Dynamo, whose own are counted."""
    follows: set[ChangeKind] = field(default_factory=set)
    """Later changes to the model that reach the compiled code. Any other is refused."""
    is_traced: bool = False
    """Dynamo traces the live model. It then traces again, in place of a refusal of any change."""
    is_cached: bool = False
    """An earlier stage decides in Python what each call skips. A graph of it would freeze that."""
    skipped_flops: Callable[[], float] | None = None
    """For a stage that leaves out a part of some calls: how much, in all calls so far. A call in
    which that does not grow is held to the limit of a single call."""
    on_change: list[Callable[[], None]] = field(default_factory=list)
    """Called after a change other than to the weights' values. They may raise `Unsupported`."""
    lock: Callable[[], AbstractContextManager[object]] = nullcontext
    """Every call of compiled code holds it. Take it to touch that code's state between calls."""

    def install(self, compiled: Callable[..., Any]) -> None:
        """Make the module run `compiled` in place of its method."""
        if hasattr(compiled, "named_modules"):
            compiled = self._around_module(compiled)
        vars(self.module)[attribute_of(self.module, self.method)] = compiled

    def _around_module(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """It may wrap this very module, as torch.compile(module) does, and must not meet itself."""
        from torch.compiler import is_dynamo_compiling

        module, original, name = self.module, self.forward, self.method
        installed, callers = original, set[int]()

        @wraps(original, updated=())
        def meanwhile(*args: Any, **kwargs: Any) -> Any:
            is_within = is_dynamo_compiling() or get_ident() in callers
            return (original if is_within else installed)(*args, **kwargs)

        def around_module(*args: Any, **kwargs: Any) -> Any:
            nonlocal installed
            attributes, key = vars(module), attribute_of(module, name)
            if not callers:
                installed, attributes[key] = attributes[key], meanwhile
            callers.add(get_ident())
            try:
                return compiled(*args, **kwargs)
            finally:
                callers.remove(get_ident())
                attributes[key] = meanwhile if callers else installed

        around_module.around = compiled  # type: ignore[attr-defined]
        return around_module


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """Options of every backend. Subclass it to add more; raise ValueError in `__post_init__`."""

    targets: TargetChoice = "default"


class Backend:
    """A compiler, or another stage. It lives in a worker process, and only `compile` is required.

    Any method may raise `Unsupported`. A backend may mutate or free what it is given.
    """

    must_compile: bool = False
    """Fail the row, rather than warn, if every layer of a target still ran eagerly."""

    is_dynamic: bool = False
    """What it saves serves other shapes too. If not, `optimize` refuses them after `load`."""

    saves_only_a_cache: bool = False
    """What it saves cannot make a result wrong, so it serves any model of the same class."""

    needs_example: bool | None = None
    """Whether the deploy lines must pass one. If None, whether it read any target's `calls`."""

    places_weights: bool = False
    """It decides what of a denoiser is on the GPU. diffusers' group offloading is then removed from
    that after the checks and before the first stage, which leaves it on the host."""

    has_own_allocator: bool = False
    """It takes GPU memory that torch cannot see. Its peak then includes the card's other gains."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def check(self, pipeline: Any, targets: Sequence[Target]) -> None:
        """Refuse a model or device here, while nothing has been changed yet."""

    def claims(self, target: Target) -> bool:
        """For a stage of the kind `pipeline`: whether it compiles this target, such as a decoder.

        No later stage is then given it. It is asked before `check`.
        """
        return False

    def settings(self) -> AbstractContextManager[object]:
        """Global settings to hold while compiling, and again around every call of a target.

        Compilation is lazy, so settings made only in `compile` would miss it.
        """
        return nullcontext()

    def compile(self, target: Target) -> Callable[..., Any]:
        """Return a callable with the signature of `target.forward`."""
        raise NotImplementedError(f"{type(self).__name__} does not define compile()")

    def compile_pipeline(self, pipeline: Any, targets: Sequence[Target]) -> None:
        """Compile the pipeline in place. Override it for a compiler that takes whole pipelines.

        The harness looks every target up again afterwards, so components may be replaced.
        """
        for target in targets:
            target.install(self.compile(target))

    def wrap(self, target: Target) -> Callable[..., Any]:
        """A function to stand around `target.forward`, as for a cache that answers whole calls.

        It comes after every stage's `compile`, so no compiler traces it, or captures it in a graph.
        """
        return target.forward

    def calibrate(
        self, strengths: Sequence[Mapping[str, Any]], judge: Callable[[Backend], float]
    ) -> Sequence[Mapping[str, Any]]:
        """For `tune`: further options for each of the spec's `strengths`, to suit this model.

        It is called only if the spec names them in `calibrated`. `judge` runs a few generations
        under the stage that it is given, and returns their mean PSNR against eager's.
        """
        return []

    def save(self, folder: Path) -> None:
        """Write what was compiled, so that `load` can start from it in another process."""

    def load(self, folder: Path) -> None:
        """Take up what `save` wrote. Called before compiling."""

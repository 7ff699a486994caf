"""Apply a row's backends to a pipeline, one after another. A single backend is a stack of one."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch

from ..contract.backend import Backend, Target, attribute_of
from ..contract.specs import Kind
from ..contract.workload import Part
from ..errors import BenchError, UnknownTarget, Unsupported, summarise
from ..protocol import FactoryRef
from .call_lock import CallLock
from .callers import Steps, steps_under_way
from .capture import outside_generations
from .edits import Edits, Policy
from .evidence import LayerCounter
from .guard import guard_regions, guarded
from .offloading import is_group_offloaded, remove_group_offloading
from .patches import Patches
from .targets import make_target
from .torch_private import is_being_traced


class StackedBackend:
    def __init__(self, stages: Mapping[Kind, Backend]) -> None:
        self.stages, self.compiler = stages, stages.get("compiler")
        self.patches = Patches()
        self.layers: dict[str, LayerCounter] = {}
        """Of each target that is compiled, as its compiler gets it."""
        self.claimed: set[str] = set()
        """The targets that the pipeline stage compiles, and no later stage gets."""
        self.under_cache: set[str] = set()
        self.skipped_flops: dict[str, Callable[[], float]] = {}
        """By target, where a stage such as sparse attention leaves out a part of its calls."""
        self.after_cache: Callable[[], None] = lambda: None
        """Called once a cache is in the model, and before any compiler."""
        self.has_taken_over = False
        """From group offloading. Until the compiler is applied, the denoiser then cannot run."""
        self.computed: Counter[str] = Counter()
        """For each target that a cache stands around, the calls that it has let through."""
        self.check_steps: Callable[[Steps], None] = lambda steps: None
        """Called before each call of the denoiser, if a stage skips work."""

    @classmethod
    def from_factories(cls, factory_refs: Mapping[Kind, FactoryRef]) -> Self:
        try:
            factories = {
                kind: factory_ref.load_factory() for kind, factory_ref in factory_refs.items()
            }
        except ImportError as error:
            raise Unsupported(f"cannot be imported: {summarise(error)}") from error
        return cls(
            {kind: make(factory_refs[kind].load_options()) for kind, make in factories.items()}
        )

    @property
    def is_dynamic(self) -> bool:
        return self.compiler is None or self.compiler.is_dynamic

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self.stages.values():
                stack.enter_context(stage.settings())
            yield

    def save(self, folder: Path) -> None:
        for kind, stage in self.stages.items():
            (own := _folder_of(kind, folder)).mkdir(exist_ok=True)
            stage.save(own)
            if own != folder and not any(own.iterdir()):
                own.rmdir()

    def load(self, folder: Path) -> None:
        for kind, stage in self.stages.items():
            if (own := _folder_of(kind, folder)).exists():
                stage.load(own)

    def apply(
        self,
        pipeline: Any,
        parts: Sequence[Part],
        targets: Sequence[Target],
        optional: Collection[str] = (),
        implicit: Collection[str] = (),
    ) -> dict[str, str]:
        """In place. The stages' settings and the guard then surround each call of the parts.

        Returns, each with its reason, the `optional` targets that a stage refuses and the
        `implicit` ones that it does not know.
        """
        if first := self.stages.get("pipeline"):
            self.claimed = {target.name for target in targets if first.claims(target)}
        if len(self.stages) > 1 and len(self.claimed) == len(targets):
            raise Unsupported("its first stage compiles all the targets, and leaves the rest none")
        refused = self._refusals(pipeline, targets, optional, implicit)
        taken = {p: t for p, t in zip(parts, targets, strict=True) if p.name not in refused}
        if any(stage.places_weights for stage in self.stages.values()):
            self._take_denoisers_over([*taken.values()])
        policies, lock = dict.fromkeys(taken, Policy()), CallLock()
        for target in taken.values():
            target.lock = functools.partial(lock.held, target.device)
        with self.settings():
            for kind, stage in self.stages.items():
                for part, policy in self._apply_stage(stage, pipeline, taken).items():
                    policies[part] &= policy
                if kind == "cache" and self.under_cache:
                    self.after_cache()
        edits = {p: Edits(t, p.module(pipeline), self.patches.log) for p, t in taken.items()}
        # Inner targets first, since the guard of an outer one would take theirs for a change.
        for part in sorted(taken, key=lambda part: -part.path.count(".")):
            module, target = part.module(pipeline), taken[part]
            attribute = attribute_of(module, part.method)
            call = self._under_settings(target.lock, getattr(module, attribute))
            if edits[part]:
                entries = [each.method for each in taken if each.module(pipeline) is module]
                with self.settings():
                    guard_regions(target, module, edits[part].regions, policies[part], self.patches)
                call = guarded(target, module, edits[part], policies[part], entries)(call)
            # Only a denoiser: other parts may run before the pipeline has settled its steps.
            skips_work = "cache" in self.stages or part.name in self.skipped_flops
            if skips_work and type(module) is type(parts[0].module(pipeline)):
                call = self._counting_steps(pipeline, target, call)
            self.patches.assign(part.name, module, attribute, call)
        for (part, target), stage in product(taken.items(), self.stages.values()):
            if part.name not in self.claimed:
                self._wrap(stage, replace(_as_it_is_now(pipeline, part, target), calls=[]))
        return refused

    def _gets(self, stage: Backend, name: str) -> bool:
        return name not in self.claimed or stage is self.stages.get("pipeline")

    def _take_denoisers_over(self, targets: Sequence[Target]) -> None:
        """After the checks, which may run them, and before a stage wraps their hooks."""
        for target in targets:
            if type(target.module) is type(targets[0].module) and is_group_offloaded(target.module):
                self.patches.on_undo(
                    target.module, remove_group_offloading(target.name, target.module)
                )
                self.has_taken_over = True

    def _wrap(self, stage: Backend, target: Target) -> None:
        """Outside the guard too, so that a skipped call costs nothing."""

        @functools.wraps(target.forward, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.computed[target.name] += 1
            return target.forward(*args, **kwargs)

        is_cache = stage is self.stages.get("cache")
        given = replace(target, forward=counted) if is_cache else target
        if (wrapped := stage.wrap(given)) is not given.forward:
            attribute = attribute_of(target.module, target.method)
            self.patches.assign(target.name, target.module, attribute, wrapped)
            if is_cache:
                self.under_cache.add(target.name)
                self.computed[target.name] = 0

    def _apply_stage(
        self, stage: Backend, pipeline: Any, originals: Mapping[Part, Target]
    ) -> dict[Part, Policy]:
        """Each stage gets the targets as the one before it left them."""
        parts = [part for part in originals if self._gets(stage, part.name)]
        targets = {part: _as_it_is_now(pipeline, part, originals[part]) for part in parts}
        for target in targets.values():
            target.is_cached = target.name in {*self.under_cache, *self.skipped_flops}
            if stage is self.compiler or target.name in self.claimed:
                self.layers[target.name] = LayerCounter(target.module)
        with self.patches.recording(pipeline) as patches, outside_generations():
            stage.compile_pipeline(pipeline, list(targets.values()))
        is_cache, policies = stage is self.stages.get("cache"), {}
        for part, target in targets.items():
            originals[part].graphs += target.graphs
            if target.skipped_flops:
                self.skipped_flops[part.name] = target.skipped_flops
            module = part.module(pipeline)
            if not callable(compiled := getattr(module, attribute_of(module, part.method))):
                raise BenchError(f"compile() returned {compiled!r} for {part.name}, not a callable")
            edits = Edits(target, module, patches)
            if edits and is_cache:
                self.under_cache.add(part.name)
            policies[part] = edits.cache_policy if is_cache else edits.policy
        return policies

    def _refusals(
        self,
        pipeline: Any,
        targets: Sequence[Target],
        optional: Collection[str],
        implicit: Collection[str],
    ) -> dict[str, str]:
        def check(some: Sequence[Target]) -> None:
            for target in some:
                _refuse_torchscript(target)
            for stage in self.stages.values():
                stage.check(pipeline, [each for each in some if self._gets(stage, each.name)])

        spare = [target for target in targets if target.name in {*optional, *implicit}]
        required = [target for target in targets if target.name not in {*optional, *implicit}]
        if spare:
            with suppress(Unsupported):
                check(targets)
                return {}
        check(required)
        refused = {}
        for target in spare:
            try:
                check([*required, target])
            except Unsupported as error:
                if target.name not in optional and not isinstance(error, UnknownTarget):
                    raise
                refused[target.name] = summarise(error)
        return refused

    def _counting_steps(
        self, pipeline: Any, target: Target, cached: Callable[..., Any]
    ) -> Callable[..., Any]:
        """What a cache loses holds only for the number of steps that it was judged at."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def count() -> None:
            if not (steps := steps_under_way(pipeline)):
                return
            self.check_steps(steps)
            if steps.is_in_a_pipeline:  # a worker's other generations are only ever shorter
                target.notes["steps"] = max(steps.run, target.notes.get("steps", 0))
                target.notes.setdefault("scheduler", steps.scheduler)

        @functools.wraps(cached, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            count()
            return cached(*args, **kwargs)

        return call

    def _under_settings(
        self, lock: Callable[[], Any], compiled: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(compiled, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_being_traced():
                with self.settings():
                    return compiled(*args, **kwargs)
            with lock(), self.settings():
                return compiled(*args, **kwargs)

        return call


def _refuse_torchscript(target: Target) -> None:
    for path, layer in target.module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise Unsupported(
                f"{target.name} has TorchScript{f' in {path}' if path else ''}, which hides its "
                "layers from every backend; build it without torch.jit"
            )


def _as_it_is_now(pipeline: Any, part: Part, original: Target) -> Target:
    target = make_target(pipeline, part, original.calls, original.device)
    return replace(target, notes=original.notes, warnings=original.warnings, lock=original.lock)


def _folder_of(kind: Kind, folder: Path) -> Path:
    return folder if kind == "compiler" else folder / f"{kind}-stage"

"""Find the blocks that a model repeats, which regional backends compile once and reuse."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..core.contract.backend import Call, Target, TargetChoice
from ..core.errors import ConfigError, Unsupported
from .generations import outside_generations
from .models import copied, observing, shapes_in, tensors_in, weights_in
from .quantised.checkpoints import format_of, is_convertible

_SMALL_LAYER = re.compile(r"norm|_mod\.|modulation|adaln|time_emb|embedder|lora_")


@dataclass
class Block:
    module: nn.Module
    input_shapes: set[object] = field(default_factory=set)

    @property
    def kind(self) -> object:
        weights = tuple((name, weight.shape) for name, weight in self.module.named_parameters())
        return type(self.module), weights, frozenset(self.input_shapes)

    @property
    def size(self) -> int:
        return sum(weight.numel() for weight in weights_in(self.module))

    def observe(self, call: Call) -> None:
        self.input_shapes.add(shapes_in(call))


def repeated_blocks(target: Target) -> list[Block]:
    """The blocks that the model declares or, failing that, those that are seen to repeat.

    Empty if little repeats, as in a VAE: compiling many different blocks saves nothing.
    """
    root = target.module
    if not target.calls and target.method != "forward":
        return []  # with no example, there is no telling which blocks this method runs
    if is_cast_around_calls(target):
        return []
    if declared := getattr(root, "_repeated_blocks", None):
        named = _outermost(root, lambda _, child: type(child).__name__ in declared)
        # Running a denoiser outside its pipeline would upset a step cache of the user's own.
        is_whole = target.method == "forward"
        if blocks := [*map(Block, dict.fromkeys(named))] if is_whole else _called(target, named):
            return blocks
    listed = _called(target, _outermost(root, _is_listed_block))
    times = Counter(block.kind for block in listed)
    repeating = [block for block in listed if times[block.kind] > 1]
    if 2 * sum(block.size for block in repeating) <= sum(block.size for block in listed):
        return []
    # A class that repeats is compiled everywhere, also where one instance is the odd one out.
    classes = {type(block.module) for block in repeating}
    return [block for block in listed if type(block.module) in classes]


def block_linears(
    targets: Sequence[Target],
    skip: Sequence[str] = (),
    multiple: int = 1,
    takes_quantised: bool = False,
) -> dict[str, list[str]]:
    """By target, the paths of the linear layers that do most of a model's work.

    Embeddings, output projections, decoders and the blocks' modulation are a small part of the
    work and a large part of an error. `skip` leaves out each path that holds one of its patterns
    as whole names. Both sizes of a layer must be multiples of `multiple`. With `takes_quantised`,
    the layers of a GGUF, fp8 or torchao checkpoint count too.
    """
    found = {t.name: _linears_in_blocks(t, multiple, takes_quantised) for t in targets}
    if not found[(first := targets[0]).name]:
        for path, layer in first.module.named_modules(prefix=first.name):
            if name := format_of(layer):
                raise Unsupported(f"the weights of {path} are quantised already, as {name}")
    everything = [path for paths in found.values() for path in paths]
    if not everything:
        raise Unsupported(f"no block of the targets has a linear layer in multiples of {multiple}")
    for pattern in skip:
        if not any(matches(path, pattern) for path in everything):
            raise ConfigError(f"skip: {pattern!r} matches no layer, such as {everything[0]}")
    kept = {
        name: [path for path in paths if not any(matches(path, pattern) for pattern in skip)]
        for name, paths in found.items()
    }
    if not any(kept.values()):
        raise ConfigError("skip: it matches every layer")
    return kept


def _linears_in_blocks(target: Target, multiple: int, takes_quantised: bool) -> list[str]:
    layers = dict(target.module.named_modules()) if target.method == "forward" else {}
    lists = [path for path, each in layers.items() if isinstance(each, nn.ModuleList)]
    starts = tuple(f"{path}.".lstrip(".") for path in lists)
    return [
        path
        for path, layer in layers.items()
        if (takes_quantised and is_convertible(layer))
        or (type(layer) is nn.Linear and not format_of(layer))
        if path.startswith(starts) and not _SMALL_LAYER.search(path)
        if not (layer.in_features % multiple or layer.out_features % multiple)
    ]


def matches(path: str, pattern: str) -> bool:
    """Whether a layer's path holds the pattern as a run of whole names."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def run_examples(target: Target) -> None:
    """Call it before anything is installed in place of the target's method."""
    for args, kwargs in copied([*target.calls]):
        inference = any(tensor.is_inference() for tensor in tensors_in((args, kwargs)))
        with torch.inference_mode(inference), torch.no_grad(), outside_generations():
            getattr(target.module, target.method)(*args, **kwargs)


def is_cast_around_calls(target: Target) -> bool:
    """As SDXL's pipeline does with a float16 VAE, whose examples then cannot run by themselves."""
    if target.method == "forward" or not target.calls:
        return False
    given = {tensor.dtype for tensor in tensors_in(target.calls[0])}
    held = {weight.dtype for weight in weights_in(target.module)}
    return torch.float32 in given and torch.float16 in held


def refuse_frame_loop(pipeline: Any, target: Target, chosen: TargetChoice) -> None:
    """For the `check` of a compiler that traces. `chosen` is its option `targets`."""
    if not isinstance(chosen, list) and _decodes_frame_by_frame(pipeline, target):
        raise Unsupported(
            "it decodes in a Python loop over frames, which tracing would unroll; "
            "name it in targets to compile it all the same"
        )


def _decodes_frame_by_frame(pipeline: Any, target: Target) -> bool:
    """As the causal VAEs of Wan and Qwen-Image do, with a cache of features between frames."""
    if target.method != "decode" or not hasattr(target.module, "clear_cache"):
        return False
    if not target.calls:
        return hasattr(pipeline, "video_processor") or not hasattr(pipeline, "image_processor")
    return any(each.dim() == 5 and each.shape[2] > 1 for each in tensors_in(target.calls[0]))


def _is_listed_block(parent: nn.Module, child: nn.Module) -> bool:
    is_composite = next(child.children(), None) is not None
    is_callable = type(child).forward is not nn.Module.forward
    return isinstance(parent, nn.ModuleList | nn.Sequential) and is_composite and is_callable


def _outermost(
    parent: nn.Module, is_block: Callable[[nn.Module, nn.Module], bool]
) -> Iterator[nn.Module]:
    for child in parent.children():
        if is_block(parent, child):
            yield child
        else:
            yield from _outermost(child, is_block)


def _called(target: Target, modules: Iterator[nn.Module]) -> list[Block]:
    """Those that the target really calls: `vae.decode` never reaches the encoder's."""
    blocks = [Block(module) for module in dict.fromkeys(modules)]
    if not target.calls:
        return blocks
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(observing(block.module, "forward", block.observe))
        run_examples(target)
    return [block for block in blocks if block.input_shapes]

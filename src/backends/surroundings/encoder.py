"""Run only a part of a text encoder, and give NaN for the rest. Between uses it is untouched."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.cache_utils import Cache

from ...toolkit.models import (
    CallLock,
    CodeWatch,
    Snapshot,
    anchor_forwards,
    copied,
    forward_hooks,
    forward_parameters,
    global_forward_hooks,
    is_adapter,
    is_compiled,
    map_tensors,
    replaced,
    shapes_in,
    tensors_in,
)
from .layer_graphs import LayerGraphs

Function = Callable[..., Any]

_MARK = "_bench_encoder"
_TOKEN_STEP = 128
"""Between the lengths of two graphs. With fewer tokens, reading the weights takes all the time."""
_OTHER_USES = ("past_key_values", "use_cache", "output_attentions", "labels")
_marking = threading.RLock()


class Reach(NamedTuple):
    """What of an encoder's work can reach a pipeline's embeddings."""

    depth: int
    """How many of its layers, where a language model's head counts as one more."""
    padding: bool


@dataclass
class Run:
    """An encoder's calls in one call of `encode_prompt`."""

    reach: Reach | None
    """With None, the encoder runs as it would without us."""
    outputs: dict[tuple[int, int], Any] | None = None
    """By call and layer. They are kept here if `reach` is None, and otherwise taken from here."""
    filler: int = 0
    """The token under the mask, where padding has no reach."""
    has_filled: bool = False
    has_graphs: bool = False
    calls: int = 0
    has_other_use: bool = False
    """Such as `generate`."""
    is_shape_usual: bool = False
    """Of the call under way."""
    nans: Any = None
    """What the layers return that this call leaves out."""
    thread: int = field(default_factory=threading.get_ident)


class Encoder:
    """It is kept on its model, so that dropping the model frees both."""

    _stack: list[Any]
    """The layers, and then any head."""
    _snapshot: Snapshot
    _code: CodeWatch
    lora_scalings: list[Any]

    def __init__(self, name: str, model: Any) -> None:
        self.name, self.model = name, model
        self.reaches: dict[type, Reach | None] = {}
        """By the class of the pipeline, once that is known."""
        self.notes: dict[str, Any] = {}
        self._lock, self._users = CallLock(), weakref.WeakSet[object]()
        self._shapes = set[object]()
        self._look()

    @classmethod
    def of(cls, name: str, model: Any, user: object) -> "Encoder | None":
        """Pipelines that share a model share this too, and so take turns."""
        if not (isinstance(model, nn.Module) and (_MARK in vars(model) or layers_of(model))):
            return None
        with _marking:
            encoder = vars(model)[_MARK] = vars(model).get(_MARK) or cls(name, model)
            encoder._users.add(user)
        return encoder

    def release(self) -> None:
        """Once a user is gone."""
        with _marking:
            if not list(self._users) and vars(self.model).get(_MARK) is self:
                del vars(self.model)[_MARK]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets None in its place."""
        return type(None), ()

    @property
    def whole(self) -> Reach:
        return Reach(len(self._stack), padding=True)

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Says whether it can be run in part, as it now is."""
        with self._lock.held(self.model.device):
            self.follow_changes()
            yield self._is_ours

    def follow_changes(self) -> None:
        now = self._snapshot.retaken()
        changes = () if now is self._snapshot else self._snapshot.changes_to(now)
        if any(each.kind != "weights" for each in changes) or any(self._code.changes()):
            self._look()
        else:
            self._snapshot = now

    @contextmanager
    def running(self, run: Run) -> Iterator[None]:
        """Within `held`."""
        with _around(self.model, partial(self._encode, run)):
            yield
        if run.has_graphs and run.calls and run.reach:
            depth = len(self._layers)
            self.notes["layers"] = f"{min(run.reach.depth, depth)} of {depth}"
            self.notes["padding"] = run.reach.padding
            self.notes["cuda_graphs"] = len(self._graphs.captured)

    def _look(self) -> None:
        model = self.model
        anchor_forwards(model)
        self.notes.clear()
        self.notes["layers"] = "left as they are"
        self._layers, head = layers_of(model), getattr(model, "lm_head", None)
        self._stack = [*self._layers, *([head] if hasattr(head, "out_features") else [])]
        # A user's hook would be given NaN, and a compiler would trace our wrappers at each call.
        self._is_ours = bool(self._layers) and not (
            model.training or global_forward_hooks() or any(map(_is_taken, model.modules()))
        )
        self._graphs = LayerGraphs(model, self._layers)
        adapters = filter(is_adapter, model.modules())
        self.lora_scalings = [each.scaling for each in adapters if hasattr(each, "scaling")]
        self._snapshot, self._code = Snapshot(model, [_MARK]), CodeWatch(model, "forward")

    def _encode(self, run: Run, own: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != run.thread:
            return own(*args, **kwargs)
        names = forward_parameters(self.model)
        given = dict(zip(names, args, strict=False)) | kwargs
        if any(given.get(name) is not None and given[name] is not False for name in _OTHER_USES):
            run.has_other_use = True
            return own(*args, **kwargs)
        run.calls += 1
        length = self._length_for(run, given) if run.reach and not run.reach.padding else None
        # Capturing takes longer than a call, so it is not for a length that may never come again.
        shapes = shapes_in(given)
        run.is_shape_usual = bool(length) or shapes in self._shapes
        self._shapes.add(shapes)
        with ExitStack() as stack:
            for index, layer in enumerate(self._stack):
                stack.enter_context(_around(layer, partial(self._run_layer, run, index)))
            return _at_length(own, given, length, run.filler) if length else own(*args, **kwargs)

    def _run_layer(self, run: Run, index: int, own: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != run.thread:
            return own(*args, **kwargs)
        layer, key = self._stack[index], (run.calls, index)
        if run.reach is None:
            output = own(*args, **kwargs)
            if run.outputs is not None:
                run.outputs[key] = output
            return output
        if index >= run.reach.depth and index == len(self._layers):
            return _nans(args[0], *args[0].shape[:-1], layer.out_features)
        if index >= max(1, run.reach.depth):
            return run.nans
        kwargs = {name: None if isinstance(v, Cache) else v for name, v in kwargs.items()}
        if run.has_graphs and self._graphs.calls:
            args = tuple(map(_with_packed_rows, args))
            kwargs = {name: _with_packed_rows(value) for name, value in kwargs.items()}
        if run.outputs is not None:
            output = copied(run.outputs[key])
        elif run.has_graphs and run.is_shape_usual and layer in self._graphs.calls:
            output = self._graphs.run(layer, args, kwargs)
        else:
            output = own(*args, **kwargs)
        if index + 1 >= run.reach.depth:
            run.nans = map_tensors(_nans_like, output)
        return output if index < run.reach.depth else run.nans

    def _length_for(self, run: Run, given: dict[str, Any]) -> int | None:
        """One of few lengths, if the call is of nothing but tokens with padding at their end."""
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        if len(tensors_in(given)) != 2 or not (torch.is_tensor(ids) and torch.is_tensor(mask)):
            return None
        is_token = mask.bool().cpu()
        if ids.dim() != 2 or ids.shape != mask.shape or not is_token[:, :1].all():
            return None
        shortest, longest = map(int, is_token.sum(1).aminmax())
        length = longest + 1  # without any padding, transformers would leave the mask out
        if self._graphs.calls:
            length += -length % _TOKEN_STEP
        if longest < mask.shape[1]:  # the pipeline pads to a length of its own
            length = min(length, mask.shape[1])
        config = self.model.config.get_text_config()
        length = min(length, getattr(config, "max_position_embeddings", length))
        if length < longest or is_token[:, longest:].any():
            return None
        run.has_filled |= shortest < length
        return length


def layers_of(model: Any) -> list[nn.Module]:
    """Those for text, which come after any for pictures."""
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        return []
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists: dict[str, nn.ModuleList] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.ModuleList) and not path.startswith(tuple(lists)):
            lists[f"{path}."] = layer
    return next((list(each) for each in reversed(lists.values()) if len(each) == depth), [])


def _around(layer: nn.Module, function: Function) -> AbstractContextManager[None]:
    """`function` is given the layer's own `forward`, whose signature `generate` reads."""
    forward = update_wrapper(partial(function, layer.forward), layer.forward, updated=())
    return replaced(layer, "forward", forward)


def _is_taken(layer: nn.Module) -> bool:
    """transformers collects hidden states by hooks of its own."""
    hooks = (hook for table in forward_hooks(layer) for hook in table.values())
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return is_compiled(layer) or not all(home.startswith("transformers.") for home in homes)


def _at_length(encode: Function, given: dict[str, Any], length: int, filler: int) -> Any:
    """The outputs have the given length again, and NaN for its padding."""
    mask = given["attention_mask"]
    is_token, more = mask.bool(), length - mask.shape[1]
    ids = functional.pad(given["input_ids"].where(is_token, filler), (0, more), value=filler)
    output = encode(**given | {"input_ids": ids, "attention_mask": functional.pad(mask, (0, more))})

    def restored(states: Tensor) -> Tensor:
        if states.dim() != 3 or states.shape[:2] != ids.shape:
            return states
        if not any(states.stride()):
            return _nans(states, *mask.shape, states.shape[2])
        states = functional.pad(states, (0, 0, 0, -more))
        return states.where(is_token[..., None].to(states.device), math.nan)

    return map_tensors(restored, output)


def _with_packed_rows(value: Any) -> Any:
    """T5's position bias has gaps in them, for which torch would attend in float32."""
    has_gaps = isinstance(value, Tensor) and value.dim() == 4 and value.stride(3) > 1
    return value.contiguous() if has_gaps else value


def _nans(like: Tensor, *shape: int) -> Tensor:
    return like.new_full((), math.nan).expand(shape)


def _nans_like(tensor: Tensor) -> Tensor:
    return _nans(tensor, *tensor.shape) if tensor.is_floating_point() else tensor

"""Change a model after `optimize`, and hold it to an eager twin that gets the same change."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import Unsupported
from ..core.models.tensors import tensors_in

Result = Literal["followed", "refused", "no effect", "ignored"]
Change = Callable[[nn.Module], AbstractContextManager[object]]
Caller = Callable[[nn.Module, dict[str, Any]], Any]

CHANGES: dict[str, Change] = {}
_FLOOR = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_WIDTH = 32


class SmallModel(nn.Module):
    """Two blocks, with something for each change to act on."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Dropout(1.0))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x).tanh()
        return x


def small_model(device: str) -> tuple[nn.Module, dict[str, Any]]:
    torch.manual_seed(0)
    return SmallModel().to(device).eval(), {"x": torch.randn(_WIDTH, _WIDTH, device=device)}


def try_changes(
    model: nn.Module,
    inputs: dict[str, Any],
    optimize: Callable[[nn.Module], nn.Module],
    call: Caller,
    tolerance: float,
) -> dict[str, Result]:
    """Each change is undone before the next. A model that stays refused is compiled again."""
    results: dict[str, Result] = {}
    twin, compiled = copy.deepcopy(model), None

    def run(model: nn.Module) -> Tensor:
        return _result(model, call(model, inputs))

    def attempt(model: nn.Module, change: Change = nullcontext) -> Tensor | None:
        try:
            with change(model):
                return run(model)
        except Unsupported:
            return None

    with torch.no_grad():
        loading: dict[str, Change] = {
            "load_state_dict": partial(_loaded_negated, model.state_dict())
        }
        for name, change in (CHANGES | loading).items():
            original = run(twin)
            if compiled is None or (before := attempt(compiled)) is None:
                compiled = optimize(copy.deepcopy(model))
                run(compiled)
                before = run(compiled)  # a backend's own state must not pass for a change
            with change(twin):
                expected = run(twin)
            got = attempt(compiled, change)
            results[name] = _judge(got, expected, original, _distance(before, original), tolerance)
    return results


def _result(model: nn.Module, outputs: Any) -> Tensor:
    """The first output or, with gradients on, the gradient of a weight."""
    output = tensors_in(outputs)[0]
    if not torch.is_grad_enabled():
        return output.clone()
    if not output.requires_grad:
        return output.new_zeros(())
    weight = _last_parameter(model)
    gradients: tuple[Tensor, ...] = torch.autograd.grad(
        output.square().sum(), weight, materialize_grads=True
    )
    return gradients[0].detach()


def _judge(
    got: Tensor | None, expected: Tensor, original: Tensor, usual_error: float, tolerance: float
) -> Result:
    if got is None:
        return "refused"
    # A large change can also multiply a lossy backend's error, as a LoRA does that of its inputs.
    effect = _distance(original, expected)
    limit = max(_FLOOR[expected.dtype], 3 * usual_error, min(tolerance, effect / 4))
    if _distance(got, expected) > limit:
        return "ignored"
    return "followed" if effect > limit else "no effect"


def is_within_rounding(got: Tensor, expected: Tensor) -> bool:
    return _distance(got, expected) <= _FLOOR.get(expected.dtype, 0)


def _distance(got: Tensor, expected: Tensor) -> float:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    error = (got.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    return float(error.nan_to_num(torch.inf))


def _named_layers(model: nn.Module, kind: type[nn.Module]) -> dict[str, Any]:
    """Those in its blocks, if it has any: around them, the model's own code may still run."""
    found = {path: layer for path, layer in model.named_modules() if isinstance(layer, kind)}
    lists = [f"{path}." for path, each in model.named_modules() if isinstance(each, nn.ModuleList)]
    return {path: each for path, each in found.items() if path.startswith(tuple(lists))} or found


def _linears(model: nn.Module) -> list[Any]:
    """Without those that a backend has added."""
    layers = _named_layers(model, nn.Linear).values()
    return [layer for layer in layers if "weight" not in dict(layer.named_buffers())]


def _last_parameter(model: nn.Module) -> Tensor:
    parameter: Tensor = [*_linears(model)[-1].parameters()][-1]
    return parameter


def _change(name: str) -> Callable[[Callable[[Any, ExitStack], object]], None]:
    """Registers a function that makes a change, and puts on the stack what undoes it."""

    def register(make: Callable[[Any, ExitStack], object]) -> None:
        @contextmanager
        def change(model: nn.Module) -> Iterator[None]:
            with ExitStack() as undo:
                torch.manual_seed(0)
                make(model, undo)
                yield

        CHANGES[name] = change

    return register


def _set(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(owner) or not hasattr(type(owner), name):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _replace(model: nn.Module, path: str, layer: nn.Module, undo: ExitStack) -> None:
    parent, _, name = path.rpartition(".")
    _set(model.get_submodule(parent), name, layer, undo)


def _with_lora(model: nn.Module, undo: ExitStack) -> list[Any]:
    from peft.tuners.lora import LoraConfig, LoraModel

    paths = [
        path for path, each in _named_layers(model, nn.Linear).items() if each in _linears(model)
    ]
    for path in paths:
        _replace(model, path, model.get_submodule(path), undo)
    for _, weight in model.named_parameters():
        undo.callback(weight.requires_grad_, weight.requires_grad)
    undo.callback(vars(model).pop, "peft_config", None)
    config = LoraConfig(r=2, lora_alpha=8, target_modules=paths, init_lora_weights=False)
    LoraModel(model, config, "default")
    return [model.get_submodule(path).eval() for path in paths]


@_change("a number on a layer")
def _(model: nn.Module, undo: ExitStack) -> None:
    for layer in _named_layers(model, nn.LayerNorm).values():
        _set(layer, "eps", 10.0, undo)


@_change("training mode")
def _(model: nn.Module, undo: ExitStack) -> None:
    undo.callback(model.eval)
    model.train()


@_change("a hook")
def _(model: nn.Module, undo: ExitStack) -> None:
    for layer in _linears(model):
        undo.enter_context(layer.register_forward_hook(lambda _, __, output: -output))


@_change("a replaced method")
def _(model: nn.Module, undo: ExitStack) -> None:
    for layer in _linears(model):
        _set(layer, "forward", lambda x, layer=layer: -nn.Linear.forward(layer, x), undo)


@_change("a patched function")
def _(model: nn.Module, undo: ExitStack) -> None:
    layer_norm = nn.functional.layer_norm
    _set(nn.functional, "layer_norm", lambda *args, **kwargs: -layer_norm(*args, **kwargs), undo)


@_change("a replaced layer")
def _(model: nn.Module, undo: ExitStack) -> None:
    for path in _named_layers(model, nn.LayerNorm):
        _replace(model, path, nn.Tanh().eval(), undo)


if find_spec("peft"):
    _change("a LoRA")(_with_lora)


@_change("autocast")
def _(model: nn.Module, undo: ExitStack) -> None:
    undo.enter_context(torch.autocast(_linears(model)[0].weight.device.type, torch.bfloat16))


@_change("gradients")
def _(model: nn.Module, undo: ExitStack) -> None:
    weight = _last_parameter(model)
    undo.callback(weight.requires_grad_, weight.requires_grad)
    weight.requires_grad_()
    undo.enter_context(torch.enable_grad())


@_change("replaced weights")
def _(model: nn.Module, undo: ExitStack) -> None:
    for layer in _linears(model):
        _set(layer, "weight", nn.Parameter(-layer.weight, layer.weight.requires_grad), undo)


@_change("weights written through .data")
def _(model: nn.Module, undo: ExitStack) -> None:
    def negate() -> None:
        for layer in _linears(model):
            for weight in (each for each in (layer.weight, layer.bias) if each is not None):
                weight.data.neg_()

    negate()
    undo.callback(negate)


@contextmanager
def _loaded_negated(checkpoint: dict[str, Tensor], model: nn.Module) -> Iterator[None]:
    model.load_state_dict({name: -weight for name, weight in checkpoint.items()})
    yield
    model.load_state_dict(checkpoint)

"""The user's own function, which returns a diffusers pipeline or a module and its inputs."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .. import Call, ConfigError, Workload
from ..toolkit.models import map_tensors
from ..toolkit.options import summarise, unknown
from ..toolkit.pipelines.declared import as_declared
from ..toolkit.pipelines.offloading import home_of
from ..toolkit.pipelines.parts import modules_of
from ..toolkit.pipelines.weights import place
from ..toolkit.pipelines.workload import DiffusersWorkload
from .checks import check_lora
from .module import ModuleWorkload
from .options import OFFERED_TO_FUNCTIONS, CustomOptions


def load(options: CustomOptions, device: torch.device, dtype: torch.dtype) -> Workload:
    builder = _Builder(options, device, dtype)
    built = builder.build()
    if hasattr(built, "components"):
        return _OwnPipeline(builder, built)
    if isinstance(built, tuple | list) and len(built) in (2, 3) and isinstance(built[0], nn.Module):
        return _OwnModule(builder, *built)
    raise ConfigError(
        f"{options.source} returned {type(built).__name__}; "
        "return a diffusers pipeline, or a module and its example inputs as (model, inputs)"
    )


def check(options: CustomOptions) -> None:
    _Builder(options, torch.device("cpu"), torch.float32)
    check_lora(options)


class _Builder:
    """Calls the function, with whichever of the run's settings it has parameters for."""

    def __init__(self, options: CustomOptions, device: torch.device, dtype: torch.dtype) -> None:
        self.options, self.device, self.dtype = options, device, dtype
        self._function = _function_at(options.source)
        signature = inspect.signature(self._function)
        self.takes = signature.parameters.keys()
        offered = {name: getattr(options, name) for name in OFFERED_TO_FUNCTIONS}
        self.home = home_of(options, device)
        offered |= {"device": self.home, "dtype": dtype, "frames": options.call.get("num_frames")}
        if "batch" in self.takes and signature.parameters["batch"].default is signature.empty:
            offered["batch"] = options.batch or 1
        self._arguments = {k: v for k, v in offered.items() if k in self.takes and v is not None}
        self._arguments |= as_declared(options.arguments, signature.parameters)
        try:
            signature.bind(**self._arguments)
        except TypeError as error:
            raise ConfigError(f"arguments: cannot call {options.source}: {error}") from None

    def build(self, **changes: Any) -> Any:
        torch.manual_seed(self.options.seed)
        return self._function(**self._arguments | changes)

    @property
    def cast_to(self) -> torch.dtype | None:
        """A function that takes `dtype` has chosen the type of everything itself."""
        return None if "dtype" in self.takes else self.dtype

    def as_call(self, inputs: Any) -> Call:
        if isinstance(inputs, Mapping):
            inputs = Call((), dict(inputs))
        elif not isinstance(inputs, Call):
            inputs = Call(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

        def moved(tensor: torch.Tensor) -> Any:
            dtype = self.cast_to if tensor.is_floating_point() else None
            return tensor.detach().to(self.device, dtype)

        call: Call = map_tensors(moved, inputs)
        return call


class _OwnPipeline(DiffusersWorkload):
    def __init__(self, builder: _Builder, pipeline: Any) -> None:
        for name, module in modules_of(pipeline).items():
            place(module, name, builder.home, builder.cast_to)
        self._built = pipeline
        options = replace(builder.options, batch=builder.options.batch or 1)
        super().__init__(options, builder.device, builder.dtype)

    def build_pipeline(self) -> Any:
        return self._built

    def describe_weights(self) -> str:
        return "your own weights"


class _OwnModule(ModuleWorkload):
    def __init__(self, builder: _Builder, model: nn.Module, inputs: Any, other: Any = None) -> None:
        options = builder.options
        super().__init__(options, builder.device, builder.dtype)
        self._builder = builder
        untouched = CustomOptions(source=options.source, arguments=options.arguments)
        for name in (field.name for field in fields(options) if field.name != "seed"):
            if getattr(options, name) != getattr(untouched, name):
                is_frames = name == "call" and options.call.keys() == {"num_frames"}
                self._require_parameter("frames" if is_frames else name)
        second = None if other is None else builder.as_call(other)
        place(model, "model", builder.device, builder.cast_to)
        self.adopt(model, builder.as_call(inputs), second, "your own weights")

    def generate_resized(self, height: int, width: int) -> Any:
        self._require_parameter("height")
        self._require_parameter("width")
        return self.run(self._builder.as_call(self._builder.build(height=height, width=width)[1]))

    def _require_parameter(self, name: str) -> None:
        if name not in (*OFFERED_TO_FUNCTIONS, "frames") or name not in self._builder.takes:
            raise ConfigError(f"{self.options.source} gives a plain module, and takes no {name}")


def _function_at(source: str) -> Callable[..., Any]:
    place, _, name = source.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise ConfigError(f"there is no file {place}")
    try:
        module = _imported(place)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {place}: {summarise(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        raise ConfigError(f"{place}: {unknown('function', name, own)}")
    return function  # type: ignore[no-any-return]


def _imported(place: str) -> ModuleType:
    """Its folder goes last on the path: neighbours can be imported, and shadow nothing."""
    if not place.endswith(".py"):
        folder, _, name = place.rpartition("/")  # a stored run names the folder that it started in
        sys.path.append(str(Path(folder).absolute()))
        return import_module(name)
    path = Path(place).absolute()
    sys.path.append(str(path.parent))
    # Under its own name where that is free, so that `keep_eager` can name its functions.
    known = sys.modules.get(path.stem)
    if known and getattr(known, "__file__", None) == str(path):
        return known
    name = path.stem if path.stem.isidentifier() and not known else "bench_backends_user_code"
    spec = spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

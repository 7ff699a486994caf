"""Check Inductor and Dynamo settings. torch itself accepts "False" for a flag, and typos."""

from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from .. import ConfigError
from ..toolkit.options import require_choice, unknown
from .torch_private import Compiler, autotune_backends, inductor_modes, setting_types

_BACKEND_LISTS = ("max_autotune_gemm_backends", "max_autotune_conv_backends")


def inductor_settings(mode: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """A mode's settings with `config` over them: `torch.compile` takes only one of the two."""
    modes = inductor_modes()
    require_choice("mode", mode, modes)
    settings = checked_settings("inductor", config)
    for key in _BACKEND_LISTS:
        for name in settings[key].split(",") if key in settings else ():
            require_choice(f"entry of {key}", name.strip().upper(), autotune_backends())
    known = setting_types("inductor")
    for key in list(settings):
        # These moved, and some releases still accept the old name without reading it.
        if key.startswith("cuda.") and (moved := key.replace("cuda.", "cutlass.", 1)) in known:
            settings |= checked_settings("inductor", {moved: settings.pop(key)})
    return modes[mode] | settings


def checked_settings(compiler: Compiler, values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings by their dotted names, each known to this torch and of the right type."""
    if not values:
        return {}
    types = setting_types(compiler)
    settings = {}
    for key, value in _flattened(values, types):
        if key not in types:
            raise ConfigError(unknown(f"{compiler.title()} setting", key, types))
        try:
            settings[key] = _converted(value, types[key])
        except TypeError:
            wanted = types[key].__name__ if type(types[key]) is type else str(types[key])
            raise ConfigError(
                f"{compiler.title()} setting {key!r} must be {wanted.replace('typing.', '')}, "
                f"got {value!r}"
            ) from None
    return settings


def _flattened(
    values: Mapping[str, Any], known: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """TOML reads `triton.cudagraphs = true` as a table within a table."""
    for name, value in values.items():
        if isinstance(value, Mapping) and prefix + name not in known:
            yield from _flattened(value, known, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _converted(value: Any, declared: Any) -> Any:
    """`value` as the declared type, which TOML may have no way to write. Raises TypeError."""
    kind, members = get_origin(declared) or declared, get_args(declared)
    if declared in (NoneType, Any):  # NoneType: a default of None, and no declaration
        return value
    if kind in (Union, UnionType):
        for member in members:
            if member is NoneType and value is not None:
                continue
            try:
                return _converted(value, member)
            except TypeError:
                continue
    elif kind is Literal:
        if any(type(value) is type(member) and value == member for member in members):
            return value
    elif kind in (list, set, tuple) and isinstance(value, list):
        item_type = members[0] if members and kind is not tuple else Any
        return kind(_converted(item, item_type) for item in value)
    elif kind is float and type(value) is int:
        return float(value)
    elif isinstance(value, kind) and (kind is bool or not isinstance(value, bool)):
        return value
    raise TypeError

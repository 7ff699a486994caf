"""Give a function the numbers and booleans that it declares, even if they were typed in quotes."""

from collections.abc import Mapping
from inspect import Parameter, formatannotation
from re import findall
from typing import Any

from ..options import unquoted

_SCALARS = {"int", "float", "bool"}


def as_declared(values: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """As text, "false" would count as true."""
    scalars = {k: v for k, v in values.items() if k in parameters and _is_scalar(parameters[k])}
    return {**values, **unquoted(scalars)}


def _is_scalar(parameter: Parameter) -> bool:
    if parameter.annotation is Parameter.empty:
        return isinstance(parameter.default, int | float)
    # An annotation may be a string, whose names need not be importable.
    names = set(findall(r"\w+", formatannotation(parameter.annotation)))
    return bool(names & _SCALARS) and "str" not in names

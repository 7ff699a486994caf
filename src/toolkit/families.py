"""The model families that are installed. Imports no torch."""

from pkgutil import resolve_name
from typing import Any

from ..core.contract.specs import FamilySpec
from ..core.registry import Registry


def family_specs() -> list[FamilySpec]:
    return list(Registry().families.values())


def load_family(spec: FamilySpec) -> Any:
    return resolve_name(spec.factory)

"""Check a plugin's options, and word its errors as the harness does. Imports no torch."""

from ..core.config.spelling import unquoted
from ..core.contract.specs import STORED_IF_SET
from ..core.errors import require_choice, require_positive, summarise, unknown
from ..core.planning.availability import missing_requirements

__all__ = [
    "STORED_IF_SET",
    "missing_requirements",
    "require_choice",
    "require_positive",
    "summarise",
    "unknown",
    "unquoted",
]

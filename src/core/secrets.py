"""Keep tokens and passwords out of all that a run stores."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

from .steering import steers

T = TypeVar("T")

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|CREDENTIAL|KEY(?![A-RT-Z])|AUTH(?!OR_)|COOKIE", re.I
)
_SETTING_NAME = re.compile(r"(PY)?TORCH|TRITON|CUDA|CC$|CXX$|.*PATH$")
_SECRET_FORM = re.compile(r"(?<=://)[^/@\s]+(?=@)|\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 6  # anything shorter would blank out ordinary words and numbers
_NEVER_FREE_TEXT = ("status", "timer", "group", "environment")


def has_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def _is_setting(name: str) -> bool:
    """A variable of torch or its tools. Any other in an `env` table may be a secret."""
    return (steers(name) or bool(_SETTING_NAME.match(name))) and not has_secret_name(name)


class Secrets:
    """The values of variables with telling names, and of those in `tables` that are no setting."""

    def __init__(self, *tables: Mapping[str, str]) -> None:
        values = {value for name, value in os.environ.items() if has_secret_name(name)}
        values |= {value for t in tables for name, value in t.items() if not _is_setting(name)}
        self._values = _longest_first(value for value in values if len(value) >= _SHORTEST)

    def hidden_in(self, data: T) -> T:
        """A copy of a text, or of JSON data, without them."""
        hidden: Any = data
        if isinstance(data, str):
            for value in self._values:
                hidden = hidden.replace(value, HIDDEN)
            hidden = without_credentials(hidden)
        elif isinstance(data, dict):
            hidden = {k: v if k in _NEVER_FREE_TEXT else self.hidden_in(v) for k, v in data.items()}
        elif isinstance(data, list | tuple):
            hidden = [self.hidden_in(item) for item in data]
        return hidden  # type: ignore[no-any-return]


def without_credentials(text: str) -> str:
    return _SECRET_FORM.sub(HIDDEN, text)


@cache
def disguised(name: str, value: str) -> str:
    """Tells values apart, and is slow to guess from: a secret may have a harmless name."""
    return digest(hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 100_000))


def digest(data: bytes) -> str:
    return "digest " + hashlib.sha256(data).hexdigest()[:8]


def _longest_first(values: Iterable[str]) -> list[str]:
    return sorted(values, key=len, reverse=True)

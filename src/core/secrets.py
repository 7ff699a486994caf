"""Keep tokens and passwords out of all that a run stores."""

import hashlib
import html
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

from .perf_env_vars import affects_speed

T = TypeVar("T")

HIDDEN = "***"
VALUES_VARIABLE = "BENCH_BACKENDS_HIDE"
"""Tells a worker the secrets that it could not recognise by itself, as a JSON list."""

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|KEY(?![A-RT-Z])|AUTH(?!OR(_|$|ITY))|COOKIE",
    re.I,
)
_SECRET_WORD = re.compile(
    r"(?<![A-Z])(PAT|PASS|PW|CREDS?|JWT|BEARER|DSN|WEBHOOK|SIG|SIGNATURE)(?![A-Z])|_PWD$", re.I
)
_ABOUT_A_SECRET = re.compile(r"_(MODE|TYPE|METHOD|SCHEME|PROVIDER|ENABLED|FILE|PATH|DIR)$", re.I)
_SETTING_NAME = re.compile(r"(PY)?TORCH|TRITON|CUDA|CC$|CXX$|.*PATH$")
# Narrower than for variables: a model's `pad_token` and `weight_key` are settings.
_SECRET_OPTION = re.compile(
    r"(^|(hf|hub|api|auth|access)[_-]?)token$|(api|access|secret|private|licen[cs]e)[_-]?key$"
    r"|(password|passwd|passphrase|secret|authorization)$",
    re.I,
)

# In each form, the group that matches is the secret.
_FORMS = re.compile(
    r"://([^/:\s\"]*:[^/\s\"]+)@|://(?<!ssh://)([^/?#\s\"]+)@"
    r"|Authorization[\\\"':= ]+(?:Bearer|Basic|token) ([\w.~+/=*-]+)"
    r"|\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,})"
)
# With no scheme before it, since HTTP libraries show only the path and the query.
_QUERY = re.compile(r"[?#](?<=[\w/][?#])[^\s\"'`<>\\)\]]+")
_PARAMETER = re.compile(r"(?<=[?#&;])(?:([^=?#&;]*)=)?([^?#&;]*[^?#&;.,:])")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%+/=.~*-]{12,}")
_PUBLIC_PARAMETER = re.compile(
    r"rev|revision|ref|commit|tag|branch|version|egg|subdirectory|sha\d+|md5|file(name)?|path"
)

_WORD = r"(?:[A-Z]?[a-z]{1,14}\d{0,2}|[A-Z]{1,14}|\d+(?:x\d+)?)"
_PLAIN_WORDS = re.compile(rf"{_WORD}(?:[-_.:, ]{_WORD})*")
_SHORTEST = 6  # anything shorter would blank out ordinary words and numbers
# Facts that a worker finds out, and that a variable may well repeat.
_FACT_KEYS = ("device", "cpu", "platform", "torch", "triton", "diffusers", "transformers")
_FREE_TEXT_KEYS = ("reason", "warnings", "left_eager", "rejection", "code")
_ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda text: repr(text)[1:-1],
    lambda text: repr(f'"{text}')[2:-1],  # beside a double quote, a single one is escaped
    lambda text: ascii(text)[1:-1],
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: quote(text, errors="replace"),
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: quote_plus(text, errors="replace"),
    lambda text: shlex.quote(f" {text}")[2:-1],
    html.escape,
)


def has_secret_name(name: str) -> bool:
    is_telling = _SECRET_NAME.search(name) or (
        _SECRET_WORD.search(name) and not affects_speed(name)
    )
    return bool(is_telling) and not _ABOUT_A_SECRET.search(name)


def _is_setting(name: str) -> bool:
    """A variable of torch or its tools. Any other in an `env` table may be a secret."""
    return (affects_speed(name) or bool(_SETTING_NAME.match(name))) and not has_secret_name(name)


class Secrets:
    """Values of variables with telling names, of `tables`, and the credentials in `options`."""

    def __init__(self, *tables: Mapping[str, str], options: Any = None) -> None:
        given = {value for t in tables for name, value in t.items() if not _is_setting(name)}
        given |= {*_secrets_among(options), *json.loads(os.environ.get(VALUES_VARIABLE, "[]"))}
        self.given = sorted(given)
        values = given | {os.environ[name] for name in os.environ if has_secret_name(name)}
        self._in_text, self._in_settings = _spellings(frozenset(values))

    def hidden_in(self, text: str) -> str:
        """For a log or a message."""
        return _without(self._in_text, text)

    def hidden_in_data(self, data: T, key: str = "") -> T:
        """A copy of JSON data. A setting stays, even if a password happens to be the same word."""
        hidden: Any = data
        if isinstance(data, str):
            values = self._in_text if key in _FREE_TEXT_KEYS else self._in_settings
            values = [] if key in _FACT_KEYS else values
            hidden = HIDDEN if _is_secret_option(key, data) else _without(values, data)
        elif isinstance(data, dict):
            hidden = {k: self.hidden_in_data(v, str(k).split(".")[-1]) for k, v in data.items()}
        elif isinstance(data, list | tuple):
            hidden = [self.hidden_in_data(item, key) for item in data]
        return hidden  # type: ignore[no-any-return]


def without_credentials(text: str, stand_in: Callable[[str], str] = lambda _: HIDDEN) -> str:
    """Replaces what its form gives away: the login and tokens in a URL, and well-known tokens."""

    def replaced(match: re.Match[str]) -> str:
        start, end = (index - match.start() for index in match.span(match.lastindex or 0))
        return match[0][:start] + stand_in(match[0][start:end]) + match[0][end:]

    def parameter(match: re.Match[str]) -> str:
        name, value = match.groups("")
        is_named = has_secret_name(name) or _SECRET_OPTION.search(name)
        is_anchor = not name and match.string[match.start() - 1] == "#"
        is_opaque = _OPAQUE.fullmatch(value) and not _PUBLIC_PARAMETER.fullmatch(name)
        return replaced(match) if is_named or (is_opaque and not is_anchor) else match[0]

    text = _QUERY.sub(lambda query: _PARAMETER.sub(parameter, query[0]), text)
    return _FORMS.sub(replaced, text)


@cache
def disguised(name: str, value: str) -> str:
    """Tells values apart, and is slow to guess from: a secret may have a harmless name."""
    return digest(hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 100_000))


def digest(data: bytes) -> str:
    return "digest " + hashlib.sha256(data).hexdigest()[:8]


def _is_secret_option(key: str, value: str) -> bool:
    """A `token` in brackets, such as `<cat-toy>`, belongs to a tokenizer."""
    is_vocabulary = key == "token" and value.endswith((">", "]"))
    return bool(value and _SECRET_OPTION.search(key)) and not is_vocabulary


def _secrets_among(options: Any, key: str = "") -> Iterator[str]:
    if isinstance(options, str):
        found = [options] if _is_secret_option(key, options) else []

        def note(credential: str) -> str:
            found.extend((credential, unquote(credential), credential.partition(":")[2]))
            return HIDDEN

        without_credentials(options, note)
        yield from filter(None, found)
    elif isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets_among(value, str(name))
    elif isinstance(options, list | tuple):
        for item in options:
            yield from _secrets_among(item, key)


@cache
def _spellings(values: frozenset[str]) -> tuple[list[str], list[str]]:
    """What to hide in free text, and what in settings too. The longest come first."""
    # Line by line too, since a log is filtered a line at a time.
    pieces = {piece.strip() for value in values for piece in (value, *value.splitlines())}
    found = {piece for piece in pieces if len(piece) >= _SHORTEST and not _is_path(piece)}
    for _ in range(2):  # an exception may quote a message that quotes the secret
        found |= {escape(text) for text in found for escape in _ESCAPES}
    in_text = sorted(found, key=len, reverse=True)
    return in_text, [text for text in in_text if not _PLAIN_WORDS.fullmatch(text)]


def _is_path(value: str) -> bool:
    """Such a variable says where something is kept."""
    return value.startswith("/") and os.path.exists(value)  # noqa: PTH110 - takes any length


def _without(values: list[str], text: str) -> str:
    for value in values:
        text = text.replace(value, HIDDEN)
    return without_credentials(text)

"""Errors whose message is written for the user, and shown without a traceback."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from .secrets import Secrets

Key = tuple[str, ...]
"""A place in the configuration, such as `("workload", "height")`."""

_MOST_CHOICES_LISTED = 16


class BenchError(Exception):
    """Something the user can act on."""


class ConfigError(BenchError, ValueError):
    """A bad flag, key or value. `key` says which, if the error is about one."""

    def __init__(self, *args: object, key: Key = ()) -> None:
        super().__init__(*args)
        self.key = key

    @classmethod
    def at(cls, key: Key, problem: str) -> "ConfigError":
        return cls(f"{'.'.join(key)}: {problem}", key=key)


class Unsupported(BenchError):
    """Raised by a backend to refuse a model or device. Its row becomes `unavailable`."""


class UnknownTarget(Unsupported):
    """A backend has no code for this kind of model. Unless it is the step or was named as a
    target, it stays eager."""


def unknown(what: str, name: str, choices: Iterable[str]) -> str:
    """Say that `name` is no valid `what`, and which valid choice is nearest."""
    valid = sorted(choices)
    message = f"unknown {what} {name!r}."
    by_lower_case = {choice.lower(): choice for choice in valid}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5):
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if 0 < len(valid) <= _MOST_CHOICES_LISTED:
        message += f" Choices: {', '.join(valid)}."
    return message


def require_positive(options: object, *names: str) -> None:
    """For `__post_init__`: each named attribute is above zero, or unset."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, got {value}")


def require_choice(what: str, value: str | None, choices: Collection[str]) -> None:
    """For `__post_init__`: the value is one of the choices, or unset."""
    if value is not None and value not in choices:
        raise ValueError(unknown(what, value, choices))


def summarise(error: BaseException, limit: int = 400) -> str:
    """One line for an exception. Compilers' messages can run to pages."""
    # Secrets go first: the start of one that is cut short could not be found afterwards.
    text = " ".join(Secrets().hidden_in(str(error)).strip().split("\n\n")[0].split())
    if not isinstance(error, BenchError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
        if len(text) > limit:
            text = text[: limit - 1] + "…"
    return text

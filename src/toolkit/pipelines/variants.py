"""Other inputs of the same shapes, so that remembering earlier ones gains a backend nothing."""

import re
import unicodedata
from typing import Any

import torch
from PIL import Image, ImageChops

_PROMPT_ARGUMENT = re.compile(r"prompt(_\d)?")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_KINDS_OF_WORD = (re.compile(r"\S+"), re.compile(r"[\u2e80-\u9fff]"))
_NUDGE = 0.03


def varied(name: str, value: Any, number: int) -> Any:
    """An argument of a call, changed a little, and in another way for each number above 0.

    Negative prompts and masks stay, as they do between a service's requests.
    """
    if name.startswith("negative") or "mask" in name:
        return value
    if isinstance(value, list):
        return [varied(name, item, number) for item in value]
    if isinstance(value, str) and _PROMPT_ARGUMENT.fullmatch(name):
        return reworded(value, number)
    if isinstance(value, Image.Image):
        return ImageChops.offset(value, number, number // value.width)
    if isinstance(value, torch.Tensor) and value.is_floating_point() and "embed" in name:
        noise = torch.rand(value.shape[-1], generator=torch.Generator().manual_seed(number))
        return (value * (1 - _NUDGE * noise.to(value.device))).to(value.dtype)
    return value


def reworded(prompt: str, number: int) -> str:
    """Its words in another order, and once the orders run out, with other letters too.

    The first word stays first, since a tokenizer splits it differently without a space before it.
    The next ones change first, so that a prompt that is cut short still differs.
    """
    word = max(_KINDS_OF_WORD, key=lambda kind: len(kind.findall(prompt)))
    words = word.findall(prompt)
    order, rest = words[:1], words[1:]
    while rest:
        choices = list(dict.fromkeys(rest))
        number, choice = divmod(number, len(choices))
        order.append(choices[choice])
        rest.remove(choices[choice])

    def shifted(letter: re.Match[str]) -> str:
        nonlocal number
        alphabet = _alphabet_of(letter[0])
        number, shift = divmod(number, len(alphabet))
        return alphabet[(alphabet.index(letter[0]) + shift) % len(alphabet)]

    placed = iter(order)
    return re.sub(r"\S", shifted, word.sub(lambda _: next(placed), prompt))


def _alphabet_of(letter: str) -> list[str]:
    """Its neighbours of the same kind, which take as many bytes."""
    start, kind = ord(letter) // 32 * 32, unicodedata.category(letter)
    return [c for c in map(chr, range(start, start + 32)) if unicodedata.category(c) == kind]


def another_prompt(prompt: str) -> str:
    """One of as many bytes and words, and as unlike it as that allows."""
    words = reversed(prompt.split())
    backwards = re.sub(r"\S+", lambda _: next(words), prompt)
    if backwards != prompt or not prompt.strip():
        return backwards
    first = prompt.strip()[0]
    neighbours = (chr(ord(first) ^ bits) for bits in range(1, 32))
    alike = (c for c in neighbours if c.isalpha() == first.isalpha() and not c.isspace())
    return prompt.replace(first, next(alike, "x"), 1)

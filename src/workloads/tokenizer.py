"""Stand-in tokenizers, so that text encoders with random weights need no vocabulary files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast

_PADDING = 0
_USUAL_LENGTH = 77
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_WORD = re.compile(r"<\|\w+\|>| ?[A-Za-z]+| ?(?!<\|)\S|[\s<]")


def byte_tokenizer(folder: Path) -> Any:
    """A real tokenizer with one token for each byte, for pipelines that may use any of its API."""
    settings = folder / "tokenizer_config.json"
    length = json.loads(settings.read_bytes()).get("model_max_length") if settings.exists() else 0
    symbols = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        model_max_length=length or _USUAL_LENGTH,
        name_or_path="bytes",
    )


class SeededTokenizer:
    """Gives each byte of a prompt a seeded id, and has just what diffusers' pipelines use."""

    added_tokens_encoder: ClassVar[dict[str, int]] = {}

    def __init__(self, vocabulary: int, model_max_length: int, seed: int) -> None:
        self.model_max_length = model_max_length
        self._vocabulary = vocabulary
        self._seed = seed

    def __call__(
        self, text: str | list[str], max_length: int | None = None, padding: Any = None, **_: Any
    ) -> Any:
        rows = [self._ids(prompt) for prompt in ([text] if isinstance(text, str) else text)]
        # Without a length, pipelines only want to know whether they cut the prompt short.
        length = max_length or 1
        end = self._vocabulary - 1  # CLIP pools at the highest id
        rows = [[*row[: length - 1], end] for row in rows]
        length = max(map(len, rows)) if padding is True else length
        ids = torch.tensor([row + [_PADDING] * (length - len(row)) for row in rows])
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids != _PADDING).long()})

    def apply_chat_template(self, messages: list[dict[str, str]], **_: Any) -> str:
        return _CHAT.format(messages[-1]["content"])

    def tokenize(self, text: str) -> list[str]:
        return text.split()

    def batch_decode(self, ids: torch.Tensor) -> list[str]:
        return [""] * len(ids)

    def _ids(self, prompt: str) -> list[int]:
        """Every id depends on the whole prompt, so that prompts differ even when cut short."""
        data = prompt.encode(errors="replace")
        size = 4 * self._count(prompt)
        noise = hashlib.shake_256(f"{self._seed}/".encode() + data).digest(size)
        words = (int.from_bytes(noise[i : i + 4], "little") for i in range(0, len(noise), 4))
        return [1 + word % (self._vocabulary - 2) for word in words]

    def _count(self, prompt: str) -> int:
        """How many ids come before the last."""
        return len(prompt.encode(errors="replace"))


class SeededWordTokenizer(SeededTokenizer):
    """One id for each word or sign, which is about as many as Qwen's tokenizer gives.

    For Qwen-Image's system prompt it is exactly as many: the pipeline cuts off 34 tokens.
    """

    def _count(self, prompt: str) -> int:
        return max(0, count_words(prompt) - 1)


def count_words(text: str) -> int:
    return len(_WORD.findall(text))

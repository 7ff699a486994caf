"""Stand-in tokenizers, so that text encoders with random weights need no vocabulary files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast

from .. import ConfigError

_PADDING = 0
_USUAL_LENGTH = 77
_ANSWER = "<|im_start|>assistant\n"
_NO_PICTURES = "a picture in the prompt needs weights = 'pretrained'"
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
    """Gives each byte of a prompt a seeded id, and has just what diffusers' pipelines use.

    It also stands in for a processor, whose own tokenizer it then is.
    """

    added_tokens_encoder: ClassVar[dict[str, int]] = {}
    pad_token, padding_side = "<pad>", "right"

    def __init__(self, vocabulary: int, model_max_length: int, seed: int) -> None:
        self.model_max_length = model_max_length
        self._vocabulary = vocabulary
        self._seed = seed

    def __call__(
        self,
        text: str | list[str],
        max_length: int | None = None,
        padding: Any = None,
        return_tensors: str | None = None,
        images: object = None,
        **_: Any,
    ) -> Any:
        if images is not None:
            raise ConfigError(_NO_PICTURES)
        rows = [self._ids(prompt) for prompt in ([text] if isinstance(text, str) else text)]
        # With "longest", pipelines only want to know whether they cut the prompt short.
        limit = max_length or (1 if padding == "longest" else self.model_max_length)
        end = self._vocabulary - 1  # CLIP pools at the highest id
        rows = [[*row[: limit - 1], end] for row in rows]
        length = limit if padding == "max_length" else max(map(len, rows))
        ids = torch.tensor([self._padded(row, length) for row in rows])
        encoded = {"input_ids": ids, "attention_mask": (ids != _PADDING).long()}
        if return_tensors is None:
            is_single = isinstance(text, str)
            return {name: (x[0] if is_single else x).tolist() for name, x in encoded.items()}
        return BatchEncoding(encoded)

    @property
    def tokenizer(self) -> Self:
        return self

    def image_processor(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(_NO_PICTURES)

    def apply_chat_template(
        self,
        conversation: list[Any],
        tokenize: bool = False,
        add_generation_prompt: bool = False,
        return_dict: bool = True,
        **options: Any,
    ) -> Any:
        chats = conversation if isinstance(conversation[0], list) else [conversation]
        texts = ["".join(map(_turn, chat)) + _ANSWER * add_generation_prompt for chat in chats]
        if not tokenize:
            return texts[0]
        encoded = self(texts, **options)
        return encoded if return_dict else encoded["input_ids"]

    def encode(self, special_token: str) -> list[int]:
        """No text has this id."""
        return [_PADDING]

    def create_mm_token_type_ids(self, rows: list[list[int]]) -> list[list[int]]:
        return [[0] * len(row) for row in rows]

    def tokenize(self, text: str) -> list[str]:
        return text.split()

    def batch_decode(self, ids: torch.Tensor) -> list[str]:
        return [""] * len(ids)

    def _padded(self, row: list[int], length: int) -> list[int]:
        padding = [_PADDING] * (length - len(row))
        return padding + row if self.padding_side == "left" else row + padding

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


def _turn(message: dict[str, Any]) -> str:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return f"<|im_start|>{message['role']}\n{text}<|im_end|>\n"


def count_words(text: str) -> int:
    return len(_WORD.findall(text))

"""Qwen-Image 2.1. Text and reference pictures come first, and never attend to what follows them.

Their keys and values are therefore the same in every step, and the pipeline keeps the first step's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import (
    QwenImage21Transformer2DModel,
    QwenImage21TransformerBlock,
)
from torch import Tensor

from ....kernels.linear import Matrix
from ....toolkit.fused import (
    Family,
    Kernels,
    Mlp,
    SelfAttention,
    SerialBlock,
    Stream,
    once,
    to_whole_tiles,
)

_MANY_ROWS = 4096
"""From these on, a block outlasts its launches, and its graph's copies would only cost time."""

Segments = list[tuple[int, int, bool]]
"""The start and end of each text or picture before the image, and whether it is text."""


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._kernels, self._heads, layers = kernels, block.attn.heads, block.img_mlp
        self._attention, out = (
            SelfAttention(block.attn, kernels),
            kernels.dense(block.attn.to_out[0]),
        )
        up = kernels.dense(layers.gate_layer, layers.proj)
        mlp = Mlp(up, "swiglu", kernels.dense(layers.out))
        self._block = SerialBlock(block.img_norm1, self._attention, out, block.img_norm2, mlp)

    def __call__(
        self,
        hidden_states: Tensor,
        modulation: Tensor,
        rotary_emb: Tensor,
        attention_mask: Tensor | None = None,
        target_token_mask: Tensor | None = None,
        layer_cache: Any = None,
        kv_cache_mode: str | None = None,
        cache_write_slice: slice | None = None,
        segments: Segments | None = None,
        key_valid: Tensor | None = None,
    ) -> Tensor:
        attention, batch = self._attention, len(hidden_states)
        stream = Stream(hidden_states, once(_modulation_rows, target_token_mask, batch))

        def attend(x: Matrix) -> Tensor:
            kept = _kept_in(layer_cache) if layer_cache and kv_cache_mode == "cached" else ()
            first = kept[0].shape[1] * batch if kept else 0
            qkv = attention.qkv.empty(first + stream.tokens * batch)
            attention.project(x, self._kernels.rotary(rotary_emb), qkv[first:])
            query, key, value = attention.split(qkv)
            for own, earlier in zip((key, value), kept, strict=False):
                self._by_sample(own[:first], batch).copy_(earlier)
            if layer_cache and kv_cache_mode == "extract" and cache_write_slice:
                parts = (
                    self._by_sample(each, batch)[:, cache_write_slice] for each in (key, value)
                )
                layer_cache.store(*map(torch.clone, parts))
            if segments is None:
                return attention.attend(query[first:], key, value, batch, attention_mask)
            return self._in_segments(query[first:], key, value, batch, segments, key_valid)

        return self._block(stream, once(_shifts_scales_and_gates, modulation), attend)

    def _by_sample(self, rows: Tensor, batch: int) -> Tensor:
        """As the cache holds them."""
        return rows.view(-1, batch, self._heads, rows.shape[1] // self._heads).transpose(0, 1)

    def _in_segments(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: int,
        segments: Segments,
        is_valid: Tensor | None,
    ) -> Tensor:
        """Each attends to itself and all before it, and text does so causally."""
        results, image = [], (segments[-1][1] if segments else 0, len(key) // batch, False)
        for start, end, is_text in (*segments, image):
            mask = None if is_valid is None else is_valid[:, None, None, :end]
            if is_text:
                causal = key.new_ones(1, 1, end - start, end, dtype=torch.bool).tril(start)
                mask = causal if mask is None else causal & mask
            own, seen = slice(start * batch, end * batch), slice(end * batch)
            results.append(self._attention.attend(query[own], key[seen], value[seen], batch, mask))
        return torch.cat(results)


def _kept_in(layer_cache: Any) -> Sequence[Tensor]:
    kept: Sequence[Tensor] = layer_cache if isinstance(layer_cache, tuple) else layer_cache.get()
    return kept


def _padded(arguments: dict[str, Any]) -> dict[str, Any]:
    """A graph can hold the kept keys and values only as tensors. Their number is the prompt's."""
    if arguments.get("kv_cache_mode") != "cached":
        return arguments
    kept, mask = arguments["layer_cache"].get(), arguments.get("attention_mask")
    count = kept[0].shape[1]
    if mask is None:
        keys = count + arguments["hidden_states"].shape[1]
        mask = kept[0].new_ones(1, 1, 1, keys, dtype=torch.bool)
    return arguments | {
        "layer_cache": tuple(to_whole_tiles(each, dim=1) for each in kept),
        "attention_mask": torch.cat([to_whole_tiles(mask[..., :count], 3), mask[..., count:]], 3),
    }


def _is_small(arguments: Mapping[str, Any]) -> bool:
    return (
        bool(arguments.get("kv_cache"))
        and arguments["hidden_states"].shape[:2].numel() < _MANY_ROWS
    )


def _modulation_rows(is_image: Tensor | None, batch: int) -> Tensor | None:
    """Its last row is for a timestep of zero, which all before the image has."""
    if is_image is None:
        return None
    samples = torch.arange(batch, device=is_image.device)
    return torch.where(is_image[:, None], samples, batch).T


def _shifts_scales_and_gates(modulation: Tensor) -> tuple[Tensor | None, ...]:
    scale, gate, mlp_scale, mlp_gate = modulation.chunk(4, dim=-1)
    return None, scale, gate.tanh(), None, mlp_scale, mlp_gate.tanh()


FAMILY = Family(
    blocks={QwenImage21TransformerBlock: Block},
    cuda_graphs=_is_small,
    padded=_padded,
    plain_models=(QwenImage21Transformer2DModel,),
    defers_sums=True,
)

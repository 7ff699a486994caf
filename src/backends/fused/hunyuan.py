"""HunyuanDiT."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.fp8 import quantise
from ...kernels.head_norm import Rotary, normalise_heads_
from ...kernels.linear_8bit import Quantised
from .parts import (
    Stream,
    as_output,
    attend,
    by_token,
    dense_type,
    modulations_of,
    normalise_qk_,
    self_attend,
    to_rows,
)


class Hunyuan:
    def __init__(self, model: Any, fp8: bool) -> None:
        self._model = model
        self._fp8 = fp8
        self._blocks = [_Block(block, fp8) for block in model.blocks]
        norms = [*(block.norm1 for block in model.blocks), model.norm_out]
        self._modulations = modulations_of(norms, fp8)

    def __call__(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        encoder_hidden_states: Tensor,
        text_embedding_mask: Tensor,
        encoder_hidden_states_t5: Tensor,
        text_embedding_mask_t5: Tensor,
        image_meta_size: Tensor | None = None,
        style: Tensor | None = None,
        image_rotary_emb: Rotary | None = None,
        return_dict: bool = True,
    ) -> Any:
        model, batch = self._model, len(hidden_states)
        embedded = model.time_extra_emb(
            timestep, encoder_hidden_states_t5, image_meta_size, style, hidden_dtype=timestep.dtype
        )
        by = iter(self._modulations(functional.silu(embedded).expand(batch, -1)))
        words = torch.cat([encoder_hidden_states, model.text_embedder(encoder_hidden_states_t5)], 1)
        is_word = torch.cat([text_embedding_mask, text_embedding_mask_t5], 1).bool()[..., None]
        text = to_rows(torch.where(is_word, words, model.text_embedding_padding), batch)
        context = quantise(text) if self._fp8 else text

        stream = Stream(to_rows(model.pos_embed(hidden_states), batch), self._fp8)
        skips: list[Tensor] = []
        for index, block in enumerate(self._blocks):
            if block.takes_skip:
                stream = block.joined(stream, skips.pop())
            block_input = block(stream, next(by), context, image_rotary_emb)
            if 0 < index < len(self._blocks) // 2:
                skips.append(block_input)

        patches = model.proj_out(stream.finished(model.norm_out.norm, next(by)))
        return as_output(self._as_image(patches, hidden_states), return_dict)

    def _as_image(self, patches: Tensor, like: Tensor) -> Tensor:
        batch, size = len(like), self._model.pos_embed.patch_size
        down, across = (length // size for length in like.shape[2:])
        image = patches.view(down, across, batch, size, size, -1).permute(2, 5, 0, 3, 1, 4)
        return image.reshape(batch, -1, down * size, across * size)


class _Block:
    def __init__(self, block: Any, fp8: bool) -> None:
        dense, own, cross = dense_type(fp8), block.attn1, block.attn2
        self._block, self._fp8 = block, fp8
        self._qkv, self._out = dense(own.to_q, own.to_k, own.to_v), dense(own.to_out[0])
        self._cross_q, self._cross_kv = dense(cross.to_q), dense(cross.to_k, cross.to_v)
        self._cross_out = dense(cross.to_out[0])
        self._up, self._down = dense(block.ff.net[0].proj), dense(block.ff.net[2])
        self.takes_skip = block.skip_linear is not None
        if self.takes_skip:
            self._join = dense(block.skip_linear)

    def joined(self, stream: Stream, skip: Tensor) -> Stream:
        return Stream(self._join(stream.joined(skip, self._block.skip_norm)), self._fp8)

    def __call__(
        self,
        stream: Stream,
        shift: Tensor,
        context: Tensor | Quantised,
        rotary: Rotary | None,
    ) -> Tensor:
        """Returns the block's input, which its first norm has summed at no cost."""
        block, batch = self._block, len(shift)
        normed = stream.normed(block.norm1.norm, shift=shift)
        block_input = stream.total()
        qkv = by_token(self._qkv(normed), batch)
        normalise_qk_(qkv, block.attn1.norm_q, block.attn1.norm_k, rotary)
        stream.add(self._out(self_attend(qkv, block.attn1.heads)))

        query = by_token(self._cross_q(stream.normed(block.norm2)), batch)
        key, value = by_token(self._cross_kv(context), batch).chunk(2, dim=2)
        normalise_heads_(query, block.attn2.norm_q, rotary=rotary)
        normalise_heads_(key, block.attn2.norm_k)
        stream.add(self._cross_out(attend(query, key, value, block.attn2.heads)))

        stream.add(self._down.after_gelu(self._up, stream.normed(block.norm3)))
        return block_input

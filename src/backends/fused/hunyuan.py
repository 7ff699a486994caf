"""HunyuanDiT."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.head_norm import normalise_heads_, rotary_table
from ...kernels.linear import Matrix
from .parts import Kernels, Stream, as_output, by_token, modulations_of, to_rows


class Hunyuan:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._model = model
        self._dense = kernels.dense
        self._blocks = [_Block(block, kernels) for block in model.blocks]
        norms = [*(block.norm1 for block in model.blocks), model.norm_out]
        self._modulations = modulations_of(norms, kernels.dense)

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
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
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
        context = self._dense.prepared(text)
        rotary = rotary_table(*image_rotary_emb, text.dtype) if image_rotary_emb else None

        stream = Stream(to_rows(model.pos_embed(hidden_states), batch), self._dense)
        skips: list[Tensor] = []
        for index, block in enumerate(self._blocks):
            if block.takes_skip:
                stream = block.joined(stream, skips.pop())
            block_input = block(stream, next(by), context, rotary)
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
    def __init__(self, block: Any, kernels: Kernels) -> None:
        dense, own, cross = kernels.dense, block.attn1, block.attn2
        self._block, self._kernels = block, kernels
        self._qkv, self._out = dense(own.to_q, own.to_k, own.to_v), dense(own.to_out[0])
        self._cross_q, self._cross_kv = dense(cross.to_q), dense(cross.to_k, cross.to_v)
        self._cross_out = dense(cross.to_out[0])
        self._up, self._down = dense(block.ff.net[0].proj), dense(block.ff.net[2])
        self.takes_skip = block.skip_linear is not None
        if self.takes_skip:
            self._join = dense(block.skip_linear)

    def joined(self, stream: Stream, skip: Tensor) -> Stream:
        return Stream(self._join(stream.joined(skip, self._block.skip_norm)), self._kernels.dense)

    def __call__(
        self,
        stream: Stream,
        shift: Tensor,
        context: Matrix,
        rotary: Tensor | None,
    ) -> Tensor:
        """Returns the block's input, which its first norm has summed at no cost."""
        block, batch, attend = self._block, len(shift), self._kernels.attend
        normed = stream.normed(block.norm1.norm, shift=shift)
        block_input = stream.total()
        qkv = by_token(block_input.new_empty(len(stream), 3 * block.attn1.inner_dim), batch)
        norms = self._kernels.qk_norms(block.attn1.norm_q, block.attn1.norm_k, rotary)
        self._qkv.write_qkv(normed, norms, qkv)
        stream.add(self._out(attend(*qkv.chunk(3, dim=2))))

        query = by_token(self._cross_q(stream.normed(block.norm2)), batch)
        key, value = by_token(self._cross_kv(context), batch).chunk(2, dim=2)
        normalise_heads_(query, block.attn2.norm_q, rotary=rotary, factor=attend.query_factor)
        normalise_heads_(key, block.attn2.norm_k)
        stream.add(self._cross_out(attend(query, key, value)))

        stream.add(self._down.after_gelu(self._up, stream.normed(block.norm3)))
        return block_input

"""FLUX.1. Text rows come before image rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.head_norm import rotary_table
from .parts import Kernels, Stream, as_output, by_token, modulations_of, to_rows


class Flux:
    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._model = model
        self._dense = kernels.dense
        self._double_blocks = [_DoubleBlock(block, kernels) for block in model.transformer_blocks]
        self._single_blocks = [_SingleBlock(b, kernels) for b in model.single_transformer_blocks]
        norms = [norm for b in model.transformer_blocks for norm in (b.norm1_context, b.norm1)]
        norms += [*(block.norm for block in model.single_transformer_blocks), model.norm_out]
        self._modulations = modulations_of(norms, kernels.dense)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        pooled_projections: Tensor,
        timestep: Tensor,
        img_ids: Tensor,
        txt_ids: Tensor,
        guidance: Tensor | None = None,
        return_dict: bool = True,
    ) -> Any:
        model, batch, dtype = self._model, len(hidden_states), hidden_states.dtype
        levels = [level.to(dtype) * 1000 for level in (timestep, guidance) if level is not None]
        embedded = model.time_text_embed(*levels, pooled_projections)
        by = iter(self._modulations(functional.silu(embedded).expand(batch, -1)))
        ids = [each[0] if each.ndim == 3 else each for each in (txt_ids, img_ids)]
        cos, sin = model.pos_embed(torch.cat(ids))
        rotary = rotary_table(cos, sin, dtype)

        text = Stream(model.context_embedder(to_rows(encoder_hidden_states, batch)), self._dense)
        image = Stream(model.x_embedder(to_rows(hidden_states, batch)), self._dense)
        for double_block in self._double_blocks:
            double_block(text, image, next(by), next(by), rotary)
        largest = torch.finfo(dtype).max  # the text stream can overflow float16
        joint = Stream(
            torch.cat([text.total().clamp(-largest, largest), image.total()]), self._dense
        )
        for single_block in self._single_blocks:
            single_block(joint, next(by), rotary)

        rows = model.proj_out(joint.finished(model.norm_out.norm, next(by))[len(text) :])
        return as_output(by_token(rows, batch).transpose(0, 1).contiguous(), return_dict)


class _Modulation(NamedTuple):
    shift: Tensor
    scale: Tensor
    gate: Tensor


def _split(modulation: Tensor, layers: int) -> list[_Modulation]:
    return [_Modulation(*part.chunk(3, dim=1)) for part in modulation.chunk(layers, dim=1)]


class _Side:
    """The layers that a double block has twice, for text and for the image."""

    def __init__(
        self,
        kernels: Kernels,
        *,
        norm1: Any,
        qkv: Any,
        qk_norms: Any,
        out: Any,
        norm2: Any,
        ff: Any,
    ) -> None:
        dense, self._kernels = kernels.dense, kernels
        self._norm1, self._norm2 = norm1, norm2
        self._norm_q, self._norm_k = qk_norms
        self._qkv, self._out = dense(*qkv), dense(out)
        self._up, self._down = dense(ff.net[0].proj), dense(ff.net[2])

    def write_qkv(self, stream: Stream, by: _Modulation, rotary: Tensor, qkv: Tensor) -> None:
        norms = self._kernels.qk_norms(self._norm_q, self._norm_k, rotary)
        self._qkv.write_qkv(stream.normed(self._norm1, by.scale, by.shift), norms, qkv)

    def finish(self, stream: Stream, attended: Tensor, gate: Tensor, by: _Modulation) -> None:
        stream.add(self._out(attended), gate)
        normed = stream.normed(self._norm2, by.scale, by.shift)
        stream.add(self._down.after_gelu(self._up, normed), by.gate)


class _DoubleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        attention = self._attention = block.attn
        self._attend = kernels.attend
        self._text = _Side(
            kernels,
            norm1=block.norm1_context.norm,
            qkv=(attention.add_q_proj, attention.add_k_proj, attention.add_v_proj),
            qk_norms=(attention.norm_added_q, attention.norm_added_k),
            out=attention.to_add_out,
            norm2=block.norm2_context,
            ff=block.ff_context,
        )
        self._image = _Side(
            kernels,
            norm1=block.norm1.norm,
            qkv=(attention.to_q, attention.to_k, attention.to_v),
            qk_norms=(attention.norm_q, attention.norm_k),
            out=attention.to_out[0],
            norm2=block.norm2,
            ff=block.ff,
        )

    def __call__(
        self, text: Stream, image: Stream, text_by: Tensor, image_by: Tensor, rotary: Tensor
    ) -> None:
        batch = len(image_by)
        rows = image_by.new_empty(len(text) + len(image), 3 * self._attention.inner_dim)
        qkv, text_len = by_token(rows, batch), len(text) // batch
        text_first, text_second = _split(text_by, 2)
        image_first, image_second = _split(image_by, 2)

        self._text.write_qkv(text, text_first, rotary[:text_len], qkv[:text_len])
        self._image.write_qkv(image, image_first, rotary[text_len:], qkv[text_len:])
        attended = self._attend(*qkv.chunk(3, dim=2))
        self._text.finish(text, attended[: len(text)], text_first.gate, text_second)
        self._image.finish(image, attended[len(text) :], image_first.gate, image_second)


class _SingleBlock:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        dense, self._kernels = kernels.dense, kernels
        self._norm, self._attention = block.norm.norm, block.attn
        self._qkv = dense(block.attn.to_q, block.attn.to_k, block.attn.to_v)
        self._up, self._out = dense(block.proj_mlp), dense(block.proj_out)

    def __call__(self, stream: Stream, modulation: Tensor, rotary: Tensor) -> None:
        [by] = _split(modulation, 1)
        normed = stream.normed(self._norm, by.scale, by.shift)
        attention = self._attention
        qkv = modulation.new_empty(len(rotary), len(modulation), 3 * attention.inner_dim)
        norms = self._kernels.qk_norms(attention.norm_q, attention.norm_k, rotary)
        self._qkv.write_qkv(normed, norms, qkv)
        attended = self._kernels.attend(*qkv.chunk(3, dim=2))
        stream.add(self._out.after_gelu(self._up, normed, front=attended), by.gate)

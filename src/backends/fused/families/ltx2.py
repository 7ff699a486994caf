"""LTX-2. Video and sound each attend to themselves, to the text, and then to each other."""

from collections.abc import Sequence
from operator import call
from typing import Any, NamedTuple

import torch
from diffusers.models.transformers.transformer_ltx2 import (
    LTX2VideoTransformer3DModel,
    LTX2VideoTransformerBlock,
)
from torch import Tensor

from .... import Unsupported
from ....kernels.head_norm import Rotary
from ....kernels.linear import Matrix
from ....toolkit.cuda_graphs import side_by_side
from ....toolkit.fused import (
    CrossAttention,
    Family,
    Kernels,
    Mlp,
    RotaryInHalves,
    SelfAttention,
    Stream,
    Trimmed,
    gated,
    once,
    rotary_table,
    to_rows,
)

Angles = tuple[Tensor, Tensor]

_VIDEO_ATTENDS, _SOUND_ATTENDS = slice(0, 2), slice(2, 4)
"""Where each modality's `across_table` has the scale and shift for that. Its gate follows."""


class _Output:
    """An attention's output layer. From LTX-2.3 on, a gate for each head comes before it."""

    def __init__(self, attention: Any, kernels: Kernels) -> None:
        self._out, gate = kernels.dense(attention.to_out[0]), attention.to_gate_logits
        self.gates = [kernels.dense(gate)] if gate else []

    def __call__(self, attended: Tensor, x: Matrix) -> Tensor:
        return self._out(gated(attended, self.gates[0](x), 2.0) if self.gates else attended)


class _Modality:
    """The layers of the video or of the sound."""

    def __init__(self, block: Any, prefix: str, kernels: Kernels) -> None:
        self._block, self._prefix = block, prefix
        own, other = ("audio", "video") if prefix else ("video", "audio")
        self.across_norm = getattr(block, f"{other}_to_{own}_norm")
        self.across_table = getattr(block, f"{own}_a2v_cross_attn_scale_shift_table")
        to_other = getattr(block, f"{other}_to_{own}_attn")
        attentions = self.own("attn1"), self.own("attn2"), to_other
        self._self = SelfAttention(attentions[0], kernels)
        self._text, self.to_other = (CrossAttention(each, kernels) for each in attentions[1:])
        self._self_out, self._text_out, self.other_out = (_Output(a, kernels) for a in attentions)
        self._mlp = Mlp.of_gelu(self.own("ff"), kernels)

    def own(self, name: str) -> Any:
        return getattr(self._block, self._prefix + name)

    def attend_to_itself(
        self,
        stream: Stream,
        modulation: Sequence[Tensor],
        rotary: Rotary | None,
        mask: Tensor | None,
        share: Tensor | None,
    ) -> None:
        """Guidance may mix attention, at this `share`, with its bare values."""
        attention, out, (shift, scale, gate, *_) = self._self, self._self_out, modulation
        x = stream.normed(self.own("norm1"), attention.qkv, *out.gates, scale=scale, shift=shift)
        qkv = attention.project(x, rotary, attention.qkv.empty(stream.tokens * stream.batch))
        query, key, value = attention.split(qkv)
        attended = attention.attend(query, key, value, stream.batch, _for_heads(mask))
        if share is not None:
            shares = to_rows(share.to(value).expand(-1, stream.tokens, -1), stream.batch)
            attended = torch.lerp(value, attended, shares)
        stream.add(out(attended, x), gate)

    def attend_to_text(
        self,
        stream: Stream,
        modulation: Sequence[Tensor],
        text: Tensor,
        text_temb: Tensor | None,
        mask: Tensor | None,
    ) -> None:
        shift, scale, gate = modulation[6:] or (None, None, None)
        readers = self._text.q, *self._text_out.gates
        x = stream.normed(self.own("norm2"), *readers, scale=scale, shift=shift)
        if self._block.cross_attn_adaln:
            text_shift, text_scale = _modulation(self.own("prompt_scale_shift_table"), text_temb)
            modulated = torch.addcmul(text_shift, text, 1 + text_scale).to(text.dtype)
            text = to_rows(modulated, stream.batch)
        attended = self._text(x, [text], stream.batch, mask=_for_heads(mask))
        stream.add(self._text_out(attended, x), gate)

    def finish(self, stream: Stream, modulation: Sequence[Tensor]) -> Tensor:
        shift, scale, gate = modulation[3:6]
        x = stream.normed(self.own("norm3"), self._mlp.up, scale=scale, shift=shift)
        stream.add(self._mlp(x), gate)
        return stream.result()


class _Side(NamedTuple):
    """A modality, as it takes part in the attention between the two."""

    layers: _Modality
    stream: Stream
    rotary: Rotary
    temb: Tensor
    gate_temb: Tensor

    def attend_to(self, other: "_Side", direction: slice) -> tuple[Tensor, Tensor]:
        """An update, and its gate."""
        attention, out = self.layers.to_other, self.layers.other_out
        x = self.normed(direction, attention.q, *out.gates)
        context = other.normed(direction, attention.kv)
        attended = attention(x, [context], self.stream.batch, (self.rotary, other.rotary))
        return out(attended, x), _modulation(self.layers.across_table[4:], self.gate_temb)[0]

    def normed(self, direction: slice, *readers: Any) -> Matrix:
        scale, shift = _modulation(self.layers.across_table[:4], self.temb)[direction]
        return self.stream.normed(self.layers.across_norm, *readers, scale=scale, shift=shift)


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        if kernels.attention(block.attn1.head_dim).is_among_gpus:
            raise Unsupported("the fused backends do not split LTX-2's tokens among GPUs")
        self._block, self._dtype = block, kernels.dtype
        self._video, self._sound = (_Modality(block, prefix, kernels) for prefix in ("", "audio_"))

    def __call__(
        self,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        audio_encoder_hidden_states: Tensor,
        temb: Tensor,
        temb_audio: Tensor,
        temb_ca_scale_shift: Tensor,
        temb_ca_audio_scale_shift: Tensor,
        temb_ca_gate: Tensor,
        temb_ca_audio_gate: Tensor,
        video_rotary_emb: Angles,
        audio_rotary_emb: Angles,
        ca_video_rotary_emb: Angles,
        ca_audio_rotary_emb: Angles,
        temb_prompt: Tensor | None = None,
        temb_prompt_audio: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        audio_encoder_attention_mask: Tensor | None = None,
        self_attention_mask: Tensor | None = None,
        use_a2v_cross_attention: bool = True,
        use_v2a_cross_attention: bool = True,
        perturbation_mask: Tensor | None = None,
        all_perturbed: object = None,
    ) -> tuple[Tensor, Tensor]:
        block, of_video, of_sound = self._block, self._video, self._sound
        video, sound = Stream(hidden_states), Stream(audio_hidden_states)
        angles = video_rotary_emb, audio_rotary_emb, ca_video_rotary_emb, ca_audio_rotary_emb
        rotaries = [once(_rotary, self._dtype, video.batch, *each) for each in angles]
        if perturbation_mask is None and all_perturbed:
            perturbation_mask = hidden_states.new_zeros(1, 1, 1)
        share = perturbation_mask if block.perturbed_attn else None

        video_mod = _modulation(block.scale_shift_table, temb)
        sound_mod = _modulation(block.audio_scale_shift_table, temb_audio)

        def video_alone() -> None:
            of_video.attend_to_itself(video, video_mod, rotaries[0], self_attention_mask, share)
            text, mask = encoder_hidden_states, encoder_attention_mask
            of_video.attend_to_text(video, video_mod, text, temb_prompt, mask)

        def sound_alone() -> None:
            of_sound.attend_to_itself(sound, sound_mod, rotaries[1], None, share)
            text, mask = audio_encoder_hidden_states, audio_encoder_attention_mask
            of_sound.attend_to_text(sound, sound_mod, text, temb_prompt_audio, mask)

        gpu = hidden_states.device if hidden_states.is_cuda else None
        side_by_side(call, [[sound_alone], [video_alone]], gpu)

        seen = _Side(of_video, video, rotaries[2], temb_ca_scale_shift, temb_ca_gate)
        heard = _Side(of_sound, sound, rotaries[3], temb_ca_audio_scale_shift, temb_ca_audio_gate)
        updates = (  # both read the streams as they were
            seen.attend_to(heard, _VIDEO_ATTENDS) if use_a2v_cross_attention else None,
            heard.attend_to(seen, _SOUND_ATTENDS) if use_v2a_cross_attention else None,
        )
        for stream, update in zip((video, sound), updates, strict=True):
            if update:
                stream.add(*update)
        both = (of_sound, sound, sound_mod), (of_video, video, video_mod)
        return side_by_side(_Modality.finish, both, gpu)[::-1]


def _modulation(table: Tensor, temb: Tensor | None) -> tuple[Tensor, ...]:
    """For each sample, or for each token."""
    return (table[None, None] if temb is None else table + temb.unflatten(2, table.shape)).unbind(2)


def _for_heads(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask[:, None]


def _rotary(dtype: torch.dtype, batch: int, cos: Tensor, sin: Tensor) -> Rotary:
    """Each head has angles of its own. Those of the kind "split" come by head."""
    if cos.dim() == 3:
        return to_rows(rotary_table(dtype, cos, sin), batch)
    angles, head_dim = torch.complex(cos, sin).transpose(1, 2).flatten(2), 2 * cos.shape[3]
    return RotaryInHalves(to_rows(rotary_table(dtype, angles), batch), head_dim, head_dim)


def _without_empty_masks(arguments: dict[str, Any]) -> Trimmed:
    """The pipeline fills the text's padding with learnt tokens, and so adds zeros to the logits."""
    names = "encoder_attention_mask", "audio_encoder_attention_mask"
    masks = {name: mask for name in names if (mask := arguments.get(name)) is not None}
    empty = (name for name, mask in masks.items() if mask.is_floating_point() and not mask.any())
    return Trimmed(arguments | dict.fromkeys(empty), {})


def _obstacle(model: Any) -> str | None:
    activation = model.config.activation_fn
    return None if activation == "gelu-approximate" else f"activation_fn = {activation!r}"


FAMILY = Family(
    blocks={LTX2VideoTransformerBlock: Block},
    chains={LTX2VideoTransformer3DModel: ("hidden_states", "audio_hidden_states")},
    trimmed=_without_empty_masks,
    detours=("spatio_temporal_guidance_blocks",),
    sensitive=("to_gate_logits",),
    obstacle=_obstacle,
)

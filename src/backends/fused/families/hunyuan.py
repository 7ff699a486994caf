"""HunyuanDiT."""

from functools import partial
from typing import Any

from diffusers import DDPMScheduler, HunyuanDiT2DModel
from diffusers.models.transformers.hunyuan_transformer_2d import HunyuanDiTBlock
from torch import Tensor

from ....toolkit.fused import CrossAttention, Family, Kernels, Mlp, SelfAttention, Stream


class Block:
    def __init__(self, block: Any, kernels: Kernels) -> None:
        self._block, self._kernels, dense = block, kernels, kernels.dense
        self._modulation = kernels.modulation(block.norm1.linear)
        self._attention = SelfAttention(block.attn1, kernels)
        self._out = dense(block.attn1.to_out[0])
        self._cross = CrossAttention(block.attn2, kernels)
        self._cross_out = dense(block.attn2.to_out[0])
        self._mlp = Mlp.of_gelu(block.ff, kernels)
        self._join = None if block.skip_linear is None else dense(block.skip_linear)

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        skip: Tensor | None = None,
    ) -> Tensor:
        block, stream, [shift] = self._block, Stream(hidden_states), self._modulation(temb)
        rotary = self._kernels.rotary(*image_rotary_emb) if image_rotary_emb else None
        if self._join:
            rows = self._join(stream.normed(block.skip_norm, self._join, skip=skip))
            stream = Stream(rows.unflatten(0, (-1, stream.batch)).transpose(0, 1))

        x = stream.normed(block.norm1.norm, self._attention.qkv, shift=shift)
        stream.add(self._out(self._attention(x, stream, rotary)))

        x = stream.normed(block.norm2, self._cross.q)
        attended = self._cross(x, [encoder_hidden_states], stream.batch, (rotary, None))
        stream.add(self._cross_out(attended))

        stream.add(self._mlp(stream.normed(block.norm3, self._mlp.up)))
        return stream.result()


def _obstacle(model: Any) -> str | None:
    activation = model.config.activation_fn
    return None if activation == "gelu-approximate" else f"activation_fn = {activation!r}"


def _keep_timesteps_on_host(pipeline: Any) -> None:
    """DDPM reads its timestep many times a step, and waits each time if that is on a GPU. The
    pipeline copies the timestep to the model's device itself."""
    if type(pipeline.scheduler) is DDPMScheduler:
        pipeline.scheduler.set_timesteps = partial(_set_timesteps, pipeline.scheduler)


def _set_timesteps(
    scheduler: Any,
    num_inference_steps: int | None = None,
    device: object = None,
    timesteps: list[int] | None = None,
) -> None:
    DDPMScheduler.set_timesteps(scheduler, num_inference_steps, "cpu", timesteps)


FAMILY = Family(
    blocks={HunyuanDiTBlock: Block},
    plain_models=(HunyuanDiT2DModel,),
    defers_sums=True,
    obstacle=_obstacle,
    pipelines={"HunyuanDiTPipeline": _keep_timesteps_on_host},
)

import pytest
import torch

from bench_backends.backends.blocks import repeated_blocks
from bench_backends.core.models.apply import make_target
from bench_backends.core.models.capture import recording


@pytest.mark.parametrize(
    ("workload", "name", "expected"),
    [
        (
            "flux-tiny",
            "transformer",
            ["FluxTransformerBlock"] * 2 + ["FluxSingleTransformerBlock"] * 4,
        ),
        ("hunyuan-dit-tiny", "transformer", ["HunyuanDiTBlock"] * 6),
        ("flux-tiny", "text_encoder", ["CLIPEncoderLayer"] * 2),
        ("flux-tiny", "text_encoder_2", ["T5Block"] * 3),
        ("flux-tiny", "vae.decode", []),
    ],
)
def test_blocks_declared_or_found(build, workload, name, expected):
    built = build(workload)
    [part] = [part for part in built.parts if part.name == name]
    with recording({name: (part.module(built.pipeline), part.method)}) as recordings:
        built.generate_other()
    target = make_target(built.pipeline, part, recordings[name].calls, torch.device("cpu"))
    assert [type(block.module).__name__ for block in repeated_blocks(target)] == expected

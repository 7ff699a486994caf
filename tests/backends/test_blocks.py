import pytest
import torch

from bench_backends.core.models.capture import recording
from bench_backends.core.models.targets import make_target
from bench_backends.toolkit.blocks import repeated_blocks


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

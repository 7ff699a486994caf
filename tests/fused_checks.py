"""Compare a fused model with eager."""

import torch

from bench_backends import optimize
from bench_backends.toolkit.pipelines.seeded import seed_weights


def error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def seeded(model, device):
    seed_weights(model, 0, "transformer")
    return model.eval().to(device)


def assert_fuses(model, limit=2e-5, **inputs):
    expected = model(**inputs)[0]
    assert 0 < error(optimize(model, "fused")(**inputs)[0], expected) < limit


def flux_latents(pipeline, **call):
    size = {"height": 32, "width": 48, "num_inference_steps": 2, "max_sequence_length": 4}
    call = {"prompt": "a cat", "output_type": "latent", **size, **call}
    return pipeline(**call, generator=torch.manual_seed(0))[0]

"""What the tests of step caches share."""

import torch

SMALL = {"depth": 2, "height": 32, "width": 32, "steps": 8}
BOLD_OPTIONS = {
    "cache:extrapolate": {"keep": 0.5},
    "cache:first-block": {"threshold": 0.6},
    "cache:magcache": {"threshold": 0.6},
    "cache:taylorseer": {
        "cache_interval": 3,
        "disable_cache_before_step": 2,
        "use_lite_mode": True,
    },
    "cache:seacache": {"threshold": 5.0},
    "cache:pyramid-attention": {"spatial_attention_timestep_skip_range": [0, 990]},
    "cache:fastercache": {"spatial_attention_timestep_skip_range": [0, 990]},
}
"""With these, each cache skips some of a few steps."""


def draw(workload, seed=0, **changes):
    call = workload.arguments(other=False) | {"output_type": "latent"} | changes
    call["generator"] = torch.Generator().manual_seed(seed)
    if not hasattr(workload.pipeline, "blocks"):
        return workload.pipeline(**call)[0]
    return workload.pipeline(**call | {"output_type": "pt"}, output="latents")


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def computed_calls(model, layer):
    """A list that gets, for each call of the model, whether that layer within it ran."""
    ran = []
    model.register_forward_pre_hook(lambda *_: ran.append(False))
    layer.register_forward_hook(lambda *_: ran.__setitem__(-1, True))
    return ran


class Stop(Exception):
    pass


def stop_midway(pipeline, step, timestep, tensors):
    if step == 4:
        raise Stop
    return tensors

"""`fast-pipeline` as a stage: its post-processing, its decoder, and what includes it."""

import diffusers as d
import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.video_processor import VideoProcessor
from torch import nn

import bench_backends as bb
from bench_backends.backends.surroundings import pictures
from fused_checks import error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_the_very_same_pixels(device, monkeypatch, dtype, channels, output_type):
    monkeypatch.setattr(pictures, "_PIECE_VALUES", 5000)
    holder = type("Holder", (), {})()
    holder.images, holder.videos = VaeImageProcessor(), VideoProcessor()
    assert pictures.convert_on_device(holder) == ["images", "videos"]
    video = torch.randn(2, channels, 5, 17, 33).to(device, dtype)
    video[0, 0, 0, 0] = torch.arange(33) / 255 - 1  # ties
    arrays = lambda out: np.array(out.float().cpu() if output_type == "pt" else out)  # noqa: E731
    for ours, theirs, x in [
        (holder.images.postprocess, VaeImageProcessor().postprocess, video[:, :, 0]),
        (holder.videos.postprocess_video, VideoProcessor().postprocess_video, video),
    ]:
        got, _ = ours(x, output_type=output_type), ours(-x, output_type=output_type)
        expected = theirs(x, output_type=output_type)
        assert type(got) is type(expected)
        np.testing.assert_array_equal(arrays(got), arrays(expected), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["fast-pipeline", "dynamo:eager+fast-pipeline"])
def test_the_decoder_is_fused_whatever_compiles_the_denoiser(build, device, stack):
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    latents = torch.randn(1, 16, 2, 2, device=device)
    expected = pipeline.vae.decode(latents).sample
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    bb.optimize(pipeline, stack)
    assert 0 < error(pipeline.vae.decode(latents).sample, expected) < 5e-3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_the_fused_backends_include_it(build, device):
    for option, is_included in [({}, True), ({"fast_pipeline": False}, False)]:
        pipeline = build("flux-tiny", device=device, depth=1).pipeline
        bb.optimize(pipeline, "fused", **option)
        assert ("postprocess" in vars(pipeline.image_processor)) == is_included
        assert (type(pipeline) is not d.FluxPipeline) == is_included


def test_refusals(build, device):
    with pytest.raises(bb.Unsupported, match="needs a diffusers pipeline"):
        bb.optimize(nn.Linear(2, 2), "fast-pipeline")
    pipeline = build("flux-tiny", device=device, depth=1).pipeline
    with pytest.raises(bb.Unsupported, match="leaves the rest none"):
        bb.optimize(pipeline, "fast-pipeline+inductor", targets=["vae.decode"])

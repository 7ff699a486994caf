"""Faults are planted in a model after its record is made, as a backend would."""

import math
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn

from bench_backends import BenchError, Part, Workload, WorkloadOptions
from bench_backends.core.worker import recorder
from bench_backends.core.worker.accuracy import follow
from bench_backends.core.worker.distance import distance, sketch
from bench_backends.core.worker.media import Media, pixels, psnr_db

INPUTS = ["img_ids", "encoder_hidden_states", "pooled_projections", "timestep", "guidance"]
HALF = [torch.bfloat16, torch.float16]


class Heads(nn.Module):
    """A large output, an exact one, a tiny one, and some that are no floats."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))

    def forward(self, x, text):
        sample = self.layers(x + text)
        outputs = {"sample": sample, "copy": x * 2, "mean": sample.mean(), "positive": x > 0}
        return outputs | {"rows": len(x)}


class Guided(Workload):
    """Eight steps, each of which calls the model for two guidance branches."""

    parts = (Part("model", "model"),)
    step = "model"

    def __init__(self, dtype=torch.float32, model=None):
        super().__init__(WorkloadOptions(), torch.device("cpu"), dtype)
        self.pipeline = SimpleNamespace(model=(model or Heads()).to(dtype), finish=torch.tanh)
        self.noise, self.texts = torch.randn(2, 4096, 64).to(dtype), torch.randn(2, 64).to(dtype)

    def generate(self, which=0):
        x = self.noise[which].clone()
        for _ in range(8):
            guided, plain = (self.pipeline.model(x, text.clone()) for text in self.texts)
            x = x - (2 * guided["sample"] - plain["sample"])
        return self.pipeline.finish(x)

    def generate_other(self):
        return self.generate(1)


def fault_of(baseline, tolerance=None):
    return follow(baseline.main, baseline.limits(baseline.main, tolerance)).fault


def in_call(number, change):
    """A hook that changes the inputs or outputs of one call."""
    calls = count(1)
    return lambda _, args, outputs: change(args, outputs) if next(calls) == number else None


def zero_a_row(_, outputs):
    outputs["sample"][1234] = 0


def shrink_a_row(_, outputs):
    outputs["sample"][1234] *= 0.75


def flip_a_flag(_, outputs):
    outputs["positive"][7, 7] ^= True


def overwrite_an_input(args, _):
    args[1][0] += 1


FAULTS = {
    "has error 0.1": lambda _, o: o | {"sample": o["sample"] * 1.105},
    "in one place": shrink_a_row,
    "as output[sample]": lambda _, o: o | {"copy": o["sample"], "sample": o["copy"]},
    "float64[4096, 64] instead of": lambda _, o: o | {"sample": o["sample"].double()},
    "[1, 64] instead of": lambda _, o: o | {"sample": o["sample"][:1]},
    "returned nothing instead of": lambda _, o: {"sample": o["sample"]},
    "differs from eager in 1 of 262144 values as output[positive]": flip_a_flag,
    "returned 7 instead of 4096 as output[rows]": lambda _, o: o | {"rows": 7},
    "NaN or infinity as output[mean]": lambda _, o: o | {"mean": o["mean"] * math.nan},
    "overwrote its input 1": overwrite_an_input,
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.slow
def test_fault_in_one_call_of_the_second_branch_is_named(baseline_of, message):
    workload = Guided(torch.bfloat16)
    workload.pipeline.model.register_forward_hook(lambda *_: None)
    baseline = baseline_of(workload)
    assert not baseline.main.record.calls["model"][5].reference
    workload.pipeline.model.register_forward_hook(in_call(6, FAULTS[message]))
    fault = fault_of(baseline)
    assert fault.endswith(", in call 6 of 16")
    assert message in fault


def test_fault_in_one_place_is_below_the_limit_overall_and_beyond_a_lossy_tolerance(baseline_of):
    workload = Guided(torch.bfloat16)
    baseline = baseline_of(workload)
    workload.pipeline.model.register_forward_hook(lambda _, args, out: zero_a_row(args, out))
    assert "in one place" in fault_of(baseline, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("side", [1, 2, 3])
def test_a_few_wrong_pixels_are_caught_in_bfloat16(build, baseline_of, side):
    workload = build("flux-tiny", torch.bfloat16, steps=1, depth=1)
    baseline = baseline_of(workload)
    assert fault_of(baseline) is None

    def spoil(_, __, picture):
        picture[:, 0, 20 : 20 + side, 30 : 30 + side] += 0.75 * picture.square().mean().sqrt()

    workload.pipeline.vae.decoder.register_forward_hook(spoil)
    assert "in one value" in fault_of(baseline)


def test_each_output_has_its_own_limit(baseline_of):
    workload = Guided(torch.bfloat16)
    baseline = baseline_of(workload)
    limits, first = baseline.limits(baseline.main, None), baseline.main.record.calls["model"][0]
    assert limits.of("model", first, "copy").overall == 4e-3
    assert limits.of("model", first, "sample").overall > 6e-3


@pytest.mark.parametrize("dtype", [torch.float32, *HALF])
def test_other_rounding_passes(baseline_of, dtype):
    workload = Guided(dtype)
    baseline, model = baseline_of(workload), workload.pipeline.model
    exact = Heads().double()
    exact.load_state_dict(model.state_dict())

    def rounded_once(x, text):
        outputs = exact(x.double(), text.double())
        return outputs | {name: outputs[name].to(dtype) for name in ("sample", "copy", "mean")}

    model.forward = rounded_once
    assert fault_of(baseline) is None


def test_output_that_the_other_branch_overwrites_is_a_fault(baseline_of):
    workload = Guided()
    baseline, memory = baseline_of(workload), torch.empty(4096, 64)
    workload.pipeline.model.register_forward_hook(
        lambda _, __, outputs: outputs | {"sample": memory.copy_(outputs["sample"])}
    )
    assert "an earlier output was overwritten" in fault_of(baseline)


def test_fault_after_the_targets(baseline_of):
    workload = Guided()
    baseline = baseline_of(workload)
    workload.pipeline.finish = torch.sin
    assert fault_of(baseline).startswith("what runs after the targets is wrong")


def test_model_that_writes_to_its_input_is_held_to_that(baseline_of):
    class InPlace(Heads):
        def forward(self, x, text):
            return super().forward(x, text.mul_(2))

    workload = Guided(model=InPlace())
    baseline = baseline_of(workload)
    assert fault_of(baseline) is None
    workload.pipeline.model.forward = lambda x, text: Heads.forward(
        workload.pipeline.model, x, text * 2
    )
    assert "left unchanged its input 1" in fault_of(baseline)


def test_large_outputs_are_kept_as_sketches_that_miss_no_fault(baseline_of, monkeypatch):
    monkeypatch.setattr(recorder, "_WHOLE_BELOW_BYTES", 0)
    monkeypatch.setattr("bench_backends.core.worker.record._OUTPUT_SKETCH", 2**14)
    workload = Guided()
    baseline = baseline_of(workload)
    sizes = [call.outputs["sample"].numel() for call in baseline.main.record.calls["model"]]
    assert (sizes, fault_of(baseline)) == ([2**18] + [2**14] * 15, None)

    def nudge_one_value(_, outputs):
        outputs["sample"][77, 7] += 0.1

    workload.pipeline.model.register_forward_hook(in_call(12, nudge_one_value))
    assert fault_of(baseline).endswith("in call 12 of 16")


def test_sketches_are_as_far_apart_as_their_tensors():
    tensor = torch.randn(10**6) + 3
    other = tensor + 0.01 * torch.randn(10**6)
    apart = distance(sketch(other, 4096), sketch(tensor, 4096)).overall
    assert apart == pytest.approx(distance(other, tensor).overall, rel=0.2)


def skip_a_block(model):
    del model.single_transformer_blocks[1]


def swap_norm_gains(model):
    for block in model.transformer_blocks:
        block.attn.norm_q, block.attn.norm_added_q = block.attn.norm_added_q, block.attn.norm_q


def zeroing(argument):
    def plant(model):
        def hook(_, args, kwargs):
            return args, kwargs | {argument: torch.zeros_like(kwargs[argument])}

        model.register_forward_pre_hook(hook, with_kwargs=True)

    return plant


@pytest.mark.parametrize(
    "plant",
    [skip_a_block, swap_norm_gains, *map(zeroing, INPUTS)],
    ids=["skipped block", "swapped gains", *INPUTS],
)
@pytest.mark.slow
def test_random_weights_let_faults_show_in_bfloat16(build, baseline_of, plant):
    workload = build("flux-tiny", torch.bfloat16, steps=2)
    baseline = baseline_of(workload)
    assert fault_of(baseline) is None
    plant(workload.pipeline.transformer)
    assert "above the limit" in fault_of(baseline)


@pytest.mark.parametrize("targets", ["default", ["transformer"]])
def test_second_denoiser_is_checked_even_if_it_is_not_compiled(build, baseline_of, targets):
    workload = build("wan-tiny")
    baseline = baseline_of(workload, targets=targets)
    del workload.pipeline.transformer_2.blocks[:]
    assert fault_of(baseline).startswith("transformer_2 has error")


def test_model_that_differs_from_itself_cannot_be_a_reference(baseline_of):
    model = Heads()
    model.layers.append(nn.Dropout(0.5))
    with pytest.raises(BenchError, match="already in eager"):
        baseline_of(Guided(model=model))


def test_overflow_is_blamed_on_the_dtype_that_overflowed(baseline_of):
    model = Heads()
    model.layers[2].weight.data *= 2e5
    with pytest.raises(BenchError, match=r"infinity in float16; .* try --dtype bfloat16"):
        baseline_of(Guided(torch.float16, model))


def test_model_without_a_float32_form_is_held_to_eager_and_says_so(baseline_of):
    class OnlyHalf(Heads):
        def forward(self, x, text):
            assert x.dtype == torch.bfloat16, "my kernel takes only bfloat16"
            return super().forward(x, text)

    workload = Guided(torch.bfloat16, OnlyHalf())
    baseline = baseline_of(workload)
    [warning] = baseline.warnings
    assert "held to eager alone: AssertionError: my kernel" in warning
    assert fault_of(baseline) is None
    workload.pipeline.model.layers[1] = nn.ReLU()
    assert "above the limit" in fault_of(baseline)


def test_psnr_is_over_every_frame(build):
    grey, lighter = (Image.new("RGB", (4, 4), (level,) * 3) for level in (100, 101))
    assert psnr_db(pixels([grey]), pixels([lighter])) == pytest.approx(48.13, abs=0.01)
    assert psnr_db(pixels([grey] * 10), pixels([grey] * 9 + [lighter])) == pytest.approx(
        58.13, 1e-3
    )
    assert psnr_db(pixels([grey]), pixels([grey])) == math.inf
    workload = build("wan-tiny", frames=9, steps=2)
    assert len(Media.of(workload, workload.generate()).pixels) == 9

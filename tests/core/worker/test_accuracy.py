import copy
import math

import pytest
import torch
from PIL import Image
from torch import nn

from bench_backends import BenchError, Call
from bench_backends.core.models.capture import recording
from bench_backends.core.worker.accuracy import Gate, relative_error
from bench_backends.core.worker.images import psnr_db
from bench_backends.core.worker.reference import float32_module, in_float32

INPUTS = ["img_ids", "encoder_hidden_states", "pooled_projections", "timestep", "guidance"]


def gate_of(module, call, dtype):
    return Gate("model", module, lambda c: module(*c.args, **c.kwargs), [call], dtype)


def first_call(workload, name):
    module = getattr(workload.pipeline, name)
    with recording({name: (module, "forward")}) as recordings:
        workload.generate_other()
    return module, recordings[name].calls[0]


@pytest.mark.parametrize("workload", ["flux-tiny", "hunyuan-dit-tiny"])
@pytest.mark.parametrize("name", ["transformer", "text_encoder", "text_encoder_2"])
def test_block_by_block_reference_equals_a_float32_copy(build, workload, name):
    module, call = first_call(build(workload, torch.bfloat16), name)
    args, kwargs = in_float32(call)
    expected = copy.deepcopy(module).float()(*args, **kwargs)[0]
    addresses = [weight.data_ptr() for weight in module.parameters()]
    with float32_module(module, whole_below=0):
        assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16, torch.float32}
        assert torch.equal(module(*args, **kwargs)[0], expected)
    assert [weight.data_ptr() for weight in module.parameters()] == addresses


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
def test_random_weights_let_faults_show_in_bfloat16(build, plant):
    model, call = first_call(build("flux-tiny", torch.bfloat16), "transformer")
    gate = gate_of(model, call, torch.bfloat16)
    assert gate.check(None)[0].fault is None
    plant(model)
    assert "above the limit" in gate.check(None)[0].fault


def test_wrong_shape_is_not_broadcast_into_a_pass():
    layer = nn.Linear(4, 4)
    gate = gate_of(layer, Call((torch.ones(2, 4),), {}), torch.float32)
    layer.register_forward_hook(lambda _, __, output: output[:1])
    assert "instead of shape [2, 4]" in gate.check(None)[0].fault


def test_model_that_differs_from_itself_cannot_be_a_reference():
    with pytest.raises(BenchError, match="already in eager"):
        gate_of(nn.Dropout(0.5), Call((torch.ones(1000),), {}), torch.float32)


def test_large_output_does_not_hide_a_wrong_small_one():
    large, small = torch.full([1000], 100.0), torch.ones(2)
    assert relative_error([large, small * 1.5], [large, small]) == pytest.approx(0.5)
    assert relative_error([large, small * torch.nan], [large, small]) == math.inf


def test_psnr():
    grey, lighter = (Image.new("RGB", (4, 4), (level,) * 3) for level in (100, 101))
    assert psnr_db(grey, lighter) == pytest.approx(48.13, abs=0.01)
    assert psnr_db(grey, grey) == math.inf

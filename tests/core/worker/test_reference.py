import copy

import pytest
import torch
from torch import nn

from bench_backends.core.models.capture import recording
from bench_backends.core.models.precision import matmul_precision, without_tf32
from bench_backends.core.worker.reference import float32_arithmetic, in_float32

CPU = torch.device("cpu")
DENOISERS = ["wan-tiny", "qwen-image-tiny", "flux2-klein-tiny", "z-image-tiny"]
PARTS = [
    *((name, "transformer") for name in DENOISERS),
    ("sdxl-tiny", "unet"),
    *(
        (name, part)
        for name in ("flux-tiny", "hunyuan-dit-tiny")
        for part in ("transformer", "text_encoder", "text_encoder_2")
    ),
]


@pytest.mark.parametrize(("name", "part"), PARTS)
def test_reference_equals_a_float32_copy_and_leaves_the_weights_alone(build, name, part):
    workload = build(name, torch.bfloat16, steps=2)
    module = getattr(workload.pipeline, part)
    with recording({part: (module, "forward")}) as recordings:
        workload.generate()
    args, kwargs = in_float32(recordings[part].calls[0])
    weights = [(weight.data_ptr(), weight.dtype) for weight in module.parameters()]
    with float32_arithmetic(CPU):
        reference = module(*args, **kwargs)[0]
    assert [(weight.data_ptr(), weight.dtype) for weight in module.parameters()] == weights
    expected = copy.deepcopy(module).float()(*args, **kwargs)[0]
    torch.testing.assert_close(reference, expected, atol=1e-5, rtol=1e-5)


def test_reference_ignores_casts_to_16_bits_and_autocast():
    x, layer = torch.randn(4, 8), nn.Linear(8, 8)
    with torch.autocast("cpu"), float32_arithmetic(CPU):
        output = layer(x.half().to(torch.bfloat16).type_as(torch.ones(1, dtype=torch.float16)))
    assert torch.equal(output, layer(x))


def precision_settings():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv)]


@pytest.fixture
def _default_precision():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for each in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            each.fp32_precision = "none"

    reset()
    yield
    reset()


@pytest.mark.usefixtures("_default_precision")
@pytest.mark.parametrize("api", ["older", "newer", "newer, for all operators"])
def test_tf32_is_switched_off_and_restored_whichever_api_set_it(api):
    if api == "older":
        torch.set_float32_matmul_precision("high")
    else:
        (torch.backends.cuda.matmul if api == "newer" else torch.backends).fp32_precision = "tf32"
    with without_tf32():
        assert (precision_settings(), matmul_precision()) == (["ieee"] * 2, "highest")
    assert (precision_settings(), matmul_precision()) == (["tf32"] * 2, "high")

import onnxruntime
import pytest
import torch
from torch import nn

import bench_backends as bb


def pytest_runtest_setup(item):
    has_provider = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    if item.get_closest_marker("gpu") and not (has_provider and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU and onnxruntime-gpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def optimized():
    def optimize(function, *example, **options):
        return bb.optimize(Function(function).eval(), "onnxruntime", example=example, **options)

    return optimize

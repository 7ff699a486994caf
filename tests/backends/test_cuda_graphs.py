"""What can be seen of CUDA graphs without a GPU."""

from contextlib import contextmanager

import torch

from bench_backends import Target
from bench_backends.toolkit import cuda_graphs


def test_capture_and_replay_happen_on_the_models_gpu(monkeypatch):
    current, seen = ["cuda:0"], []

    @contextmanager
    def switched(device):
        current.append(str(device))
        yield
        current.pop()

    class Graph:
        def __init__(self, *_):
            seen.append(("capture", current[-1]))

        def replay(self, _):
            seen.append(("replay", current[-1]))

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(cuda_graphs, "_Graph", Graph)
    cuda_graphs.CudaGraphed(Target("model", None, "forward", abs, [], torch.device("cuda:1")), abs)(
        1
    )
    assert seen == [("capture", "cuda:1"), ("replay", "cuda:1")]

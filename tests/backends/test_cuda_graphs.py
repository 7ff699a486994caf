"""What can be seen of CUDA graphs without a GPU."""

from contextlib import contextmanager

import torch

from bench_backends import Target
from bench_backends.toolkit import cuda_graphs
from bench_backends.toolkit.block_graphs import Slots
from bench_backends.toolkit.signature import split


def test_capture_and_replay_happen_on_the_models_gpu(monkeypatch):
    current, seen = ["cuda:0"], []

    @contextmanager
    def switched(device):
        current.append(str(device))
        yield
        current.pop()

    class Graph:
        output = split(None)[0]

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


def test_slots_overlay_earlier_sets_and_not_each_other():
    slots, first = Slots(), [torch.randn(3, 50).t(), torch.ones(7, dtype=torch.bool)]
    with torch.inference_mode():
        earlier = slots.like([*first, torch.randn(1, 4, dtype=torch.complex64).expand(2, 4)])
    for slot in earlier:
        slot.fill_(1)
    earlier[1].zero_()
    assert [each.stride() for each in earlier] == [(1, 50), (1,), (4, 1)]
    assert [bool(each.all()) for each in earlier] == [True, False, True]
    assert slots.like(first[1:])[0].data_ptr() == earlier[0].data_ptr()
    slots.like([torch.empty(10_000)])[0].zero_()
    assert earlier[0].all()

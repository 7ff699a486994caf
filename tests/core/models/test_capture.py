from contextlib import contextmanager
from types import SimpleNamespace

import torch

from bench_backends import Backend, Part
from bench_backends.core.models.capture import recording
from bench_backends.core.models.stacked_backend import StackedBackend
from bench_backends.core.models.targets import make_target
from bench_backends.core.models.tensors import copied


def test_copies_keep_the_strides_of_slices_and_expansions():
    for view in (torch.randn(2, 6, 4)[:, 2:], torch.randn(1).expand(3), torch.randn(2, 3).t()):
        copy = copied(view)
        assert (copy.stride(), copy.tolist()) == (view.stride(), view.tolist())
        assert copy.data_ptr() != view.data_ptr()


def test_recording_keeps_the_first_of_each_shape_and_the_last_and_then_leaves():
    layer = torch.nn.ReLU(inplace=True)
    with recording({"layer": (layer, "forward")}) as recordings:
        for value, size in ((-1, 1), (-2, 1), (-3, 2), (-4, 1)):
            layer(torch.full([size], float(value)))
    assert [call.args[0][0].item() for call in recordings["layer"].calls] == [-1, -3, -4]
    assert recordings["layer"].count == 4
    assert "forward" not in vars(layer)


def test_backend_may_return_a_module_that_wraps_the_target():
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    class Wraps(Backend):
        def compile(self, target):
            return torch.compile(target.module, backend=compiler)

    pipeline, part = SimpleNamespace(model=torch.nn.Linear(2, 2)), Part("model", "model")
    expected = pipeline.model(torch.ones(2))
    StackedBackend({"compiler": Wraps(None)}).apply(
        pipeline, [part], [make_target(pipeline, part, [], torch.device("cpu"))]
    )
    for _ in range(2):
        assert torch.equal(pipeline.model(torch.ones(2)), expected)
    assert len(graphs) == 1


def test_settings_hold_while_compiling_and_during_calls_and_never_between():
    state = {"on": False}

    class Lazy(Backend):
        @contextmanager
        def settings(self):
            state["on"] = True
            yield
            state["on"] = False

        def compile(self, target):
            while_compiling = state["on"]
            return lambda: (while_compiling, state["on"])

    pipeline, part = SimpleNamespace(model=torch.nn.Identity()), Part("model", "model")
    StackedBackend({"compiler": Lazy(None)}).apply(
        pipeline, [part], [make_target(pipeline, part, [], torch.device("cpu"))]
    )
    assert not state["on"]
    assert pipeline.model() == (True, True)
    assert not state["on"]

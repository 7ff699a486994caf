"""AOTInductor gives wrong answers without raising; the backend must not."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

from bench_backends import Call, Target, Unsupported, optimize
from bench_backends.backends.aoti.backend import Aoti
from bench_backends.backends.options import AotiOptions

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("aoti")]

WIDTH = 1024


class Block(nn.Module):
    def __init__(self, index, power):
        super().__init__()
        self.index, self.power = index, power
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(1))
        self.register_buffer("shift", torch.rand(1), persistent=False)

    def forward(self, x, scale):
        return self.linear(x).tanh() ** self.power * self.gain * scale + self.shift


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(index, power) for index, power in enumerate((1, 1, 1, 3)))

    def forward(self, x, scale=2.0):
        for block in self.blocks:
            x = block(x, scale=scale)
        return x


X = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def built():
    model = Model().eval().requires_grad_(False)
    eager = copy.deepcopy(model)
    backend = Aoti(AotiOptions(regional=True))
    target = Target("model", model, "forward", model.forward, [Call((X,), {})], X.device)
    with torch.no_grad():
        backend.compile(target)
    return model, eager, backend, target


def test_blocks_share_a_package_unless_they_compute_something_else(built):
    model, eager, _, target = built
    assert target.notes["packages_compiled"] == 2
    torch.testing.assert_close(model(X * 2), eager(X * 2))


def test_other_strides_give_the_right_answer(built):
    model, eager, *_ = built
    for x in (X.t().contiguous().t(), torch.randn(4, 2 * WIDTH)[:, ::2], X[:1].expand(4, -1)):
        torch.testing.assert_close(model(x), eager(x))


@pytest.mark.parametrize(
    ("args", "difference"),
    [
        ((X[:2],), r"argument 0 was float32\[4, 1024\] on cpu, and is now float32\[2, 1024\]"),
        ((X.double(),), "is now float64"),
        ((X, 3.0), "argument scale was 2.0, and is now 3.0"),
    ],
)
def test_other_inputs_are_refused(built, args, difference):
    with pytest.raises(Unsupported, match=difference):
        built[0](*args)


class KVCache:
    def __init__(self):
        self.keys = torch.ones(WIDTH)


class CachedBlock(nn.Linear):
    def forward(self, x, kept):
        return super().forward(x) + kept.keys


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(CachedBlock(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, kept):
        for block in self.blocks:
            x = block(x, kept)
        return x


@pytest.mark.parametrize("regional", [False, True])
def test_an_object_whose_contents_would_be_frozen_is_refused(target_of, regional):
    target = target_of(Cached(), X, KVCache())
    with pytest.raises(Unsupported, match="arguments of the type KVCache;"):
        Aoti(AotiOptions(regional=regional)).compile(target)


def test_weights_are_the_live_ones(built):
    model, eager, *_ = built
    for each in (model, eager):
        each.blocks[1].linear.weight.mul_(0.5)
        each.blocks[2].gain = nn.Parameter(torch.tensor([0.25]), requires_grad=False)
    torch.testing.assert_close(model(X), eager(X))


def test_weight_in_another_layout_is_refused(built):
    weight = built[0].blocks[0].linear.weight
    original, weight.data = weight.data, weight.data.t().contiguous().t()
    try:
        with pytest.raises(Unsupported, match=r"linear\.weight"):
            built[0](X)
    finally:
        weight.data = original


def test_saved_packages_hold_no_weights_and_serve_other_ones(built, tmp_path, target_of):
    built[2].save(tmp_path)
    assert max(file.stat().st_size for file in tmp_path.iterdir()) < WIDTH * WIDTH * 4
    backend, target = Aoti(AotiOptions(regional=True)), target_of(Model(), X)
    expected = target.forward(X)
    backend.load(tmp_path)
    torch.testing.assert_close(backend.compile(target)(X), expected)
    assert target.notes["packages_compiled"] == 0


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x) * (2 if x.shape[1] > 100 else 1)


def test_dynamic_package_takes_other_sizes_and_refuses_what_export_assumed_away(
    target_of, tmp_path
):
    builder, loader = (Aoti(AotiOptions(dynamic=True)) for _ in range(2))
    target = target_of(Branching(), torch.randn(3, 5, 8))
    built = builder.compile(target)
    builder.save(tmp_path)
    loader.load(tmp_path)
    for compiled in (built, loader.compile(target)):
        for x in (torch.randn(2, 9, 8), torch.randn(8, 100, 7).permute(2, 1, 0)):
            torch.testing.assert_close(compiled(x), target.forward(x))
        for shape in ((3, 101, 8), (3, 5, 9), (5, 8)):
            with pytest.raises(Unsupported, match="built for other inputs"):
                compiled(torch.randn(shape))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_tensor_that_a_layer_sets_in_each_call_stays_real(target_of):
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))), torch.randn(2, 4)
    compiled = Aoti(AotiOptions()).compile(target_of(model, x))
    assert type(model[0].weight) is torch.Tensor
    torch.testing.assert_close(compiled(x), model(x))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, *inputs):
        return self.function(self, *inputs)


@dataclass
class Boxed:
    value: torch.Tensor


@dataclass(frozen=True)
class Frozen:
    value: torch.Tensor


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def counting(model, x):
    model.count = model.count + 1
    return x + model.count


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda _, x: (x + 1, Boxed(x * 2)), "outputs of the type Boxed"),
        (lambda _, x: (x + 1, Frozen(x * 2)), "outputs of the type Frozen"),
        (lambda _, x: (x + 1, Slotted(x * 2)), "outputs of the type Slotted"),
        (lambda _, x: (x + 1, partial(torch.add, x * 2)), "outputs of the type partial"),
        (lambda _, x: (x + 1, x.sum().item()), "an output that is a Python number"),
        (counting, "its buffer count"),
    ],
)
def test_a_result_that_would_be_frozen_is_refused(function, what):
    with pytest.raises(Unsupported, match=f"would freeze .*{what}"):
        optimize(Function(function).eval(), "aoti", example=torch.ones(4))


def test_a_tensor_that_the_example_passes_twice_is_two_inputs():
    x = torch.ones(4)
    model = optimize(Function(lambda _, a, b: a - 2 * b).eval(), "aoti", example=(x, x))
    assert torch.equal(model(x, x * 0), x)

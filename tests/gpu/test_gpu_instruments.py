"""The instruments that only a GPU can exercise."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench_backends import Target, Unsupported, measure
from bench_backends.core.worker import do_bench
from bench_backends.core.worker.flops import count_flops
from bench_backends.core.worker.memory import MemoryMeter, release_unused
from bench_backends.core.worker.reference import float32_arithmetic
from bench_backends.core.worker.telemetry import Telemetry
from bench_backends.core.worker.timing import Stopwatch
from bench_backends.toolkit.block_graphs import BlockGraphs
from bench_backends.toolkit.cuda_graphs import CudaGraphed

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("cycles", [100, 300_000_000], ids=["microseconds", "a FLUX step"])
@pytest.mark.parametrize("all_samples", [True, False], ids=["samples", "quantiles"])
def test_do_bench_gives_the_count_asked_for(cycles, all_samples, monkeypatch):
    monkeypatch.setattr(do_bench, "returns_all_samples", lambda: all_samples)
    stopwatch = Stopwatch(GPU)

    def work():
        torch.cuda._sleep(cycles)

    work()
    timing = stopwatch.time_calls(work, stopwatch.lap(work, 2).per_call_s, count=12)
    assert (timing.timer, len(timing.samples_ms)) == ("do_bench", 12)
    assert timing.median_ms > cycles / 4e6


def graph_of(function, device="cuda"):
    return CudaGraphed(
        Target("model", None, "forward", function, [], torch.device(device)), function
    )


def test_measure_finds_the_gpu_by_itself():
    torch.ones(1, device=GPU)
    timing = measure(lambda: torch.cuda._sleep(20_000_000), samples=6)
    assert timing.wall_ms > 5
    assert timing.median_ms > 5


def test_power_and_clock_are_read_under_load():
    matrix = torch.randn(8192, 8192, device=GPU, dtype=torch.bfloat16)
    telemetry = Telemetry(GPU)
    with telemetry.watching() as load:
        Stopwatch(GPU).lap(lambda: matrix @ matrix, calls=600)
    assert 300 < load.clock_mhz < 4000
    assert 30 < load.power_w < 1.2 * telemetry.facts()["power_limit_w"]


def test_another_process_on_the_gpu_is_noticed():
    torch.ones(1, device=GPU)
    holder = "import torch; x = torch.ones(1).cuda(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", holder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as other:
        other.stdout.readline()
        shared = Telemetry(GPU).has_other_processes()
        other.communicate(b"\n")
    assert shared


def test_peak_memory_includes_the_intermediates_of_a_cuda_graph():
    x = torch.ones(1, device=GPU)
    graphed = graph_of(lambda x: x.repeat(2**28).sum())
    graphed(x)
    meter = MemoryMeter(GPU)
    graphed(x)
    assert meter.peak_bytes() - torch.cuda.max_memory_allocated() >= 2**30


@pytest.mark.parametrize(
    ("work", "is_counted"),
    [("x = torch.ones(2**29, device='cuda')", True), ("torch.cuda.init()", False)],
)
def test_peak_memory_includes_a_child_only_if_it_uses_the_gpu(work, is_counted):
    torch.ones(1, device=GPU)
    script = f"import torch; {work}; print(flush=True); input()"

    def added():
        release_unused(GPU)
        alone = MemoryMeter(GPU).peak_bytes()
        with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as child:
            child.stdout.readline()
            beside = MemoryMeter(GPU).peak_bytes()
            child.communicate(b"\n")
        return beside - alone

    # It goes by the whole card's use, which falls when another test frees memory meanwhile.
    assert any(added() >= 2**31 for _ in range(5)) if is_counted else added() == 0


def test_cuda_graph_follows_its_inputs_and_its_outputs_last():
    graphed = graph_of(lambda x, scale: {"y": x * scale})
    ones = torch.ones(4, device=GPU)
    outputs = [graphed(ones, 2), graphed(ones * 5, 2), graphed(ones, 3), graphed(ones[:2], 2)]
    assert [out["y"].tolist() for out in outputs] == [[2] * 4, [10] * 4, [3] * 4, [2] * 2]
    with pytest.raises(Unsupported, match="CPU tensor"):
        graphed(ones, torch.tensor(2.0))


def test_cuda_graph_refuses_an_output_that_it_cannot_copy():
    graphed = graph_of(lambda x: SimpleNamespace(y=x * 2))
    for _ in range(2):
        with pytest.raises(Unsupported, match="returns a SimpleNamespace"):
            graphed(torch.ones(2, device=GPU))


def test_graph_captured_in_inference_mode_replays_outside_it():
    graphed = graph_of(lambda x: x * 2)
    with torch.inference_mode():
        graphed(torch.ones(2, device=GPU))
    assert graphed(torch.full((2,), 3.0, device=GPU)).tolist() == [6, 6]


@pytest.mark.parametrize("of_blocks", [False, True])
def test_graph_outlives_the_cublas_workspaces(of_blocks, target_of):
    """cuBLAS uses its workspace only for some sizes, such as few rows with long sums."""
    sizes = [(64, 2**16, 64), (1, 3072, 3072), (512, 7680, 3072), (4096, 3072, 128)]
    pairs = [
        [torch.randn(rows, k, device=GPU, dtype=dtype) for rows in (m, n)]
        for m, k, n in sizes
        for dtype in (torch.bfloat16, torch.float32)
    ]

    def products(pairs):
        return [x @ weight.T for x, weight in pairs]

    target = target_of(torch.nn.Linear(1, 1, device=GPU))
    if of_blocks:
        call = partial(BlockGraphs().run, products, {"pairs": pairs})
    else:
        call = partial(CudaGraphed(target, products), pairs)
    expected = call()
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does around each capture of its own
    torch.cuda.empty_cache()
    neighbour = torch.zeros(2**25, device=GPU, dtype=torch.uint8)
    assert all(map(torch.equal, call(), expected))
    assert not neighbour.any()


@pytest.mark.parametrize("of_blocks", [False, True])
def test_many_shapes_are_all_kept_and_share_their_memory(of_blocks):
    calls = []

    def block(x, bias):
        calls.append(len(x))
        return (x.repeat(1, 8).sin() + bias)[:, ::8].add(x.mul_(2)), bias

    graphs = BlockGraphs()
    run = (lambda **given: graphs.run(block, given)) if of_blocks else graph_of(block)
    bias, reserved = torch.randn(8192, device=GPU), []
    for rows in [*range(4096, 3776, -16)] * 2:
        x = torch.randn(rows, 1024, device=GPU)
        got = run(x=x.clone(), bias=bias)
        calls_so_far = len(calls)
        assert all(map(torch.equal, got, block(x, bias)))
        del calls[calls_so_far:], got, x
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert len(calls) == 20 * (2 if of_blocks else 3)
    # Each graph's work takes 256 MiB, and a whole model's also keeps its own input and output.
    assert reserved[-1] - reserved[0] < (100 if of_blocks else 20 * 64) * 2**20


def test_reference_does_not_use_tf32():
    convolution = torch.nn.Conv2d(256, 256, 3).to(GPU)
    x = torch.randn(4, 256, 32, 32, device=GPU)
    with float32_arithmetic(GPU):
        output = convolution(x)
    exact = convolution.double()(x.double())
    assert (output - exact).norm() / exact.norm() < 2e-5


def test_attention_counts_as_on_the_cpu():
    q = torch.randn(2, 4, 256, 64, device=GPU, dtype=torch.bfloat16)
    flops = count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q))
    assert flops == 4 * 2 * 4 * 256 * 256 * 64


def test_random_weights_equal_the_cpus(build):
    on_cpu, on_gpu = (build("flux-tiny", torch.bfloat16, device) for device in ("cpu", "cuda"))
    assert on_gpu.describe()["fingerprint"] == on_cpu.describe()["fingerprint"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_graph_on_a_gpu_that_is_not_the_current_one():
    graphed = graph_of(lambda x: x * 2, "cuda:1")
    assert [graphed(torch.tensor(x, device="cuda:1")).item() for x in (1, 2, 3)] == [2, 4, 6]

"""Targets, times and compilation, in the context that a pipeline gives them."""

import time
from functools import partial

import accelerate
import diffusers
import pytest
import torch
from torch import nn

from bench_backends import Backend, BenchError, Call, Unsupported, Workload
from bench_backends.core.models.torch_private import compiler_activity
from bench_backends.core.worker import recorder
from bench_backends.core.worker.accuracy import follow
from bench_backends.core.worker.compiling import Compilation
from bench_backends.core.worker.fresh import FreshCalls
from bench_backends.toolkit.pipelines.parts import find_parts
from support import ROOT

pytestmark = pytest.mark.slow

DYNAMO = {
    "backend": "bench_backends.backends.dynamo:Dynamo",
    "options_type": "bench_backends.backends.options:DynamoOptions",
    "name": "eager",
}


def compiled(baseline):
    """Also checks that it is right, and still compiled once the first generation has ended."""
    compilation = Compilation(baseline)
    findings = compilation.compile(baseline.examples, baseline.limits(baseline.main, None))
    assert findings.fault is None
    compilation.warm_up()
    return compilation


def measure(baseline, names):
    return baseline.meter.measure(baseline.main, names, baseline.requests, baseline.own_media)


def test_both_denoisers_are_targets_and_count_towards_the_flops(build, baseline_of):
    baseline = baseline_of(build("wan-tiny"))
    record = baseline.main.record
    assert [part.name for part in baseline.chosen] == ["transformer", "transformer_2", "vae.decode"]
    steps = len(record.calls["transformer"]) + len(record.calls["transformer_2"])
    flops = {name: calls[0].flops for name, calls in record.calls.items()}
    assert steps == 2 * baseline.workload.options.steps
    assert record.total_flops() == steps * flops["transformer"] + flops["vae.decode"]


def test_any_module_that_runs_between_steps_is_a_default_target(build, baseline_of):
    workload = build("flux-tiny")
    pipeline = workload.pipeline
    pipeline.corrector, pipeline.unused = nn.Linear(64, 64), nn.Linear(1, 1)
    step = pipeline.scheduler.step
    pipeline.scheduler.step = lambda noise, *args, **kw: step(
        pipeline.corrector(noise), *args, **kw
    )
    workload.parts = find_parts(pipeline)
    names = [part.name for part in baseline_of(workload).chosen]
    assert names == ["transformer", "vae.decode", "corrector"]


def test_later_worker_computes_only_its_examples(build, baseline_of):
    baseline_of(build("flux-tiny", steps=12))
    workload, runs = build("flux-tiny", steps=12), []
    workload.pipeline.transformer.proj_out.register_forward_hook(lambda *_: runs.append(1))
    first, last = baseline_of(workload).examples["transformer"]
    assert len(runs) == 2
    assert first.kwargs["timestep"] == 1 > 0.3 > last.kwargs["timestep"]


def test_worker_whose_eager_differs_makes_its_own_record(build, baseline_of):
    baseline_of(build("flux-tiny"))
    baseline = baseline_of(build("flux-tiny", seed=1))
    assert "is the model seeded" in baseline.warnings[0]
    assert follow(baseline.main, baseline.limits(baseline.main, None)).fault is None


def test_flop_count_that_fails_costs_only_that_figure(build, baseline_of, monkeypatch):
    monkeypatch.setattr(recorder, "count_flops", lambda _: 1 / 0)
    baseline = baseline_of(build("flux-tiny"))
    first = baseline.main.record.calls["transformer"][0]
    assert (baseline.main.record.total_flops(), list(first.reference)) == (None, ["0"])
    assert "the FLOPs of transformer could not be counted" in baseline.warnings[0]


def test_timed_calls_get_new_tensors_with_new_values_and_the_same_layout():
    with torch.inference_mode():
        sliced = torch.randn(2, 8, 16, dtype=torch.bfloat16)[:, 2:]
    work = FreshCalls(lambda *args: args, Call((sliced, sliced, torch.arange(3)), {}))
    work.prepare(50)
    calls = [work() for _ in range(50)]
    assert len({str(first.tolist()) for first, _, _ in calls}) == 50
    for first, second, ids in calls:
        assert (first.stride(), first.is_inference(), first is second) == ((128, 16, 1), True, True)
        assert (ids.tolist(), ids.is_inference()) == ([0, 1, 2], False)


class RemembersValues(Backend):
    miss_s = 0.02

    def compile(self, target):
        known = {}

        def forward(*args, **kwargs):
            key = kwargs["hidden_states"].numpy().tobytes()
            if key not in known:
                time.sleep(self.miss_s)
                known[key] = target.forward(*args, **kwargs)
            return known[key]

        return forward


def test_remembering_inputs_gains_nothing_alone_or_in_a_generation(build, baseline_of):
    baseline = baseline_of(
        build("flux-tiny"), f"{__name__}:RemembersValues", targets=["transformer"]
    )
    compiled(baseline)
    figures = measure(baseline, ["transformer"]).figures
    assert min(figures.step.samples_ms) >= 20
    assert figures.pipeline.median_ms >= 4 * 20


class QuickWhenAlone(Backend):
    """Slow whenever the timestep has changed."""

    def compile(self, target):
        last = [None]

        def forward(*args, **kwargs):
            last.append(kwargs["timestep"].item())
            time.sleep(0.2 * (last[-1] != last[-2]))
            return target.forward(*args, **kwargs)

        return forward


def test_time_alone_is_not_believed_against_the_generation(build, baseline_of):
    workload = build("flux-tiny", steps=2)
    baseline = baseline_of(workload, f"{__name__}:QuickWhenAlone", targets=["transformer"])
    compiled(baseline)
    result = measure(baseline, ["transformer"])
    figures = result.figures
    assert (figures.step.timer, figures.step.median_ms >= 200) == ("generation", True)
    assert any("so the latter is reported" in warning for warning in result.warnings)
    inside_ms = sum(target.in_generation.median_ms for target in figures.targets.values())
    assert inside_ms + figures.outside_targets_ms == pytest.approx(figures.pipeline.median_ms, 0.2)


class RefusesDecoders(Backend):
    def check(self, pipeline, targets):
        if any(target.method == "decode" for target in targets):
            raise Unsupported("no decoders")

    def compile(self, target):
        return target.forward


class FailsOnDecoders(Backend):
    def compile(self, target):
        if target.method == "decode":
            target.module.decoder.conv_in.forward = None
            raise RuntimeError("no decoders")
        return target.forward


class FailsLaterOnDecoders(Backend):
    def compile(self, target):
        def fail(*_):
            raise RuntimeError("no decoders")

        if target.method == "decode":
            target.module.decoder.conv_in = nn.Identity()
            target.module.decoder.forward = fail
        return target.forward


@pytest.mark.parametrize("kind", ["RefusesDecoders", "FailsOnDecoders", "FailsLaterOnDecoders"])
def test_decoder_that_a_backend_cannot_take_stays_eager_unless_it_was_named(
    build, baseline_of, kind
):
    compilation = compiled(baseline_of(build("flux-tiny"), f"{__name__}:{kind}"))
    assert [part.name for part in compilation.compiled] == ["transformer"]
    assert compilation.left_eager["vae.decode"].endswith("no decoders")
    with pytest.raises(Exception, match="no decoders"):
        compiled(baseline_of(build("flux-tiny"), f"{__name__}:{kind}", targets=["vae.decode"]))


def test_vae_that_is_cast_up_around_its_decode(build, baseline_of):
    workload = build("sdxl-tiny", torch.float16, steps=2)
    baseline = baseline_of(workload, **DYNAMO, targets=["vae.decode"])
    assert compiled(baseline).eager_shares == {"vae.decode": 0}
    assert baseline.examples["vae.decode"][0].args[0].dtype == torch.float32
    assert measure(baseline, ["vae.decode"]).figures.pipeline
    assert workload.pipeline.vae.dtype == torch.float16


def model_offload(pipeline):
    pipeline.enable_model_cpu_offload(device="cpu")


def sequential_offload(pipeline):
    accelerate.cpu_offload(pipeline.transformer, torch.device("cpu"))


def group_offload(pipeline):
    pipeline.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)


def int8_weights(pipeline):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(pipeline.transformer, Int8WeightOnlyConfig())


def layerwise_casting(pipeline):
    pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


def another_attention(pipeline):
    pipeline.transformer.set_attention_backend("_native_math")


@pytest.fixture
def _default_attention():
    with diffusers.attention_backend("native"):
        yield


@pytest.mark.usefixtures("_default_attention")
@pytest.mark.parametrize(
    "prepare",
    [
        model_offload,
        sequential_offload,
        group_offload,
        layerwise_casting,
        int8_weights,
        another_attention,
    ],
)
def test_pipeline_as_people_hold_it_has_a_true_reference(build, baseline_of, prepare):
    workload = build("flux-tiny", torch.bfloat16, steps=2)
    prepare(workload.pipeline)
    baseline = baseline_of(workload)
    first = baseline.main.record.calls["transformer"][0]
    assert baseline.warnings == []
    assert 0.003 < first.eager_errors["0"].overall < 0.03
    assert first.flops == 21_213_184
    assert measure(baseline, ["transformer", "vae.decode"]).figures.pipeline


def test_compiled_code_outlasts_offloading(build, baseline_of):
    workload = build("flux-tiny", steps=2, depth=1)
    model_offload(workload.pipeline)
    baseline = baseline_of(workload, **DYNAMO, targets=["transformer"])
    assert compiled(baseline).eager_shares == {"transformer": 0}


def test_step_cache_is_timed_by_the_generation_and_still_checked(build, baseline_of):
    workload = build("flux-tiny", steps=8)
    workload.pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    baseline = baseline_of(workload)
    assert "transformer skips work" in baseline.warnings[0]
    assert baseline.main.record.total_flops() is None
    figures = measure(baseline, ["transformer", "vae.decode"]).figures
    in_generation = figures.targets["transformer"].in_generation
    assert figures.step.timer == "generation"
    assert figures.step.median_ms == pytest.approx(in_generation.median_ms / 8)
    limits = baseline.limits(baseline.main, None)
    assert follow(baseline.main, limits).fault is None
    workload.pipeline.transformer.register_forward_hook(
        lambda _, __, kwargs, output: (output[0] * (kwargs["timestep"] > 0.5),), with_kwargs=True
    )
    assert "has error 1," in follow(baseline.main, limits).fault


def test_inference_mode_compiles_once(build, baseline_of):
    workload = build("flux-tiny", steps=2, depth=1)
    workload._call = torch.inference_mode()(workload._call)
    baseline = baseline_of(workload, **DYNAMO, targets=["transformer"])
    before = compiler_activity().graphs
    compiled(baseline)
    measure(baseline, ["transformer"])
    assert compiler_activity().graphs == before + 1


class KeepsOutputsByTimestep(Backend):
    """Right in its first generation, and at the steps that every schedule shares."""

    def compile(self, target):
        known = {}

        def forward(*args, **kwargs):
            key = kwargs["timestep"].item()
            if key == 1 or key not in known:
                known[key] = target.forward(*args, **kwargs)
            return (known[key][0].clone(),)

        return forward


def test_state_that_outlives_a_generation_is_caught(build, baseline_of):
    backend = f"{__name__}:KeepsOutputsByTimestep"
    baseline = baseline_of(build("flux-tiny", steps=7, depth=1), backend, targets=["transformer"])
    compiled(baseline)
    assert "in call 2 of 7" in follow(baseline.other, baseline.limits(baseline.other, None)).fault


def test_remembering_a_workload_that_repeats_itself_fails(build, baseline_of, monkeypatch):
    workload = build("flux-tiny", steps=2, depth=1)
    workload.generate = partial(workload.generate_with_seed, 0)
    for method in ("generate_with_seed", "new_request"):
        monkeypatch.setattr(type(workload), method, getattr(Workload, method))
    # On a busy machine a hit can take 10 ms, and a miss must still be 5 times that.
    monkeypatch.setattr(RemembersValues, "miss_s", 0.3)
    baseline = baseline_of(workload, f"{__name__}:RemembersValues", targets=["transformer"])
    compiled(baseline)
    with pytest.raises(BenchError, match="as if it remembered them"):
        measure(baseline, ["transformer"])


@pytest.mark.parametrize("nets", [1, 2])
def test_controlnet_is_a_target_with_the_limit_of_its_working_calls(build, baseline_of, nets):
    window = {"control_guidance_start": 0.15, "control_guidance_end": 0.5}
    call = {key: [value] * nets if nets > 1 else value for key, value in window.items()}
    options = {"arguments": {"nets": nets}, "call": call, "steps": 6, "height": 16, "width": 16}
    workload = build(f"{ROOT}/tests/tiny_pipelines.py:controlled", torch.bfloat16, **options)
    baseline = baseline_of(workload)
    assert [part.name for part in baseline.chosen] == ["unet", "controlnet", "vae.decode"]
    calls = baseline.main.record.calls["controlnet"]
    assert [call.index for call in calls if call.reference] == [0, 2]
    assert min(error.overall for error in calls[2].eager_errors.values()) > 1e-3

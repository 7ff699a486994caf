import copy
import os
import signal
import time

import pytest
import torch

import bench_backends as bb
from bench_backends import testing
from bench_backends.core.models.evidence import LayerCounter
from support import PLANTED, register

TOY = {"device": "cpu", "samples": 2}


@pytest.fixture(autouse=True)
def planted(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PLANTED)
    monkeypatch.chdir(tmp_path)


def process_state():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    settings = [repr(config.get_config_copy()) for config in (dynamo, inductor)]
    return settings, torch.get_float32_matmul_precision(), signal.getsignal(signal.SIGTERM)


@pytest.mark.slow
def test_compare_is_silent_typed_and_leaves_the_caller_alone(capfd, tmp_path):
    (tmp_path / "bench.toml").write_text("not read unless asked for")
    before, events = (process_state(), dict(os.environ)), []
    run = bb.compare(
        ("exits",),
        "toy",
        matmul_precision="high",
        out=tmp_path / "o",
        on_progress=events.append,
        **TOY,
    )
    assert (process_state(), dict(os.environ)) == before
    assert capfd.readouterr() == ("", "")
    assert [(row.backend, row.status) for row in run] == [("eager", "ok"), ("exits", "failed")]
    assert [(e.backend, e.status) for e in events if e.status] == [
        ("eager", "ok"),
        ("exits", "failed"),
    ]
    assert bb.Progress(backend="exits", phase="compile") in events
    assert bb.load_results(str(tmp_path / "o")) == run


def test_mistake_is_an_exception():
    with pytest.raises(bb.ConfigError, match="Did you mean 'samples'"):
        bb.compare(["eager"], "toy", sampels=3)


@pytest.mark.slow
def test_interrupt_carries_the_finished_rows():
    def interrupt(event):
        if event.backend == "honest" and event.phase == "build":
            raise KeyboardInterrupt

    with pytest.raises(bb.Interrupted) as stop:
        bb.compare(["honest"], "toy", on_progress=interrupt, **TOY)
    assert [row.status for row in stop.value.run] == ["ok", "interrupted"]


@pytest.mark.slow
def test_optimize_a_live_pipeline_without_leaking_settings(build):
    workload = build("flux-tiny", text_encoders=False, depth=1, steps=2)
    layers, before = LayerCounter(workload.pipeline.transformer), process_state()
    expected, eager_runs = workload.generate().images[0], layers.count(workload.generate)
    assert bb.optimize(workload.pipeline, "dynamo:aot_eager", dynamo={"recompile_limit": 3})
    assert workload.generate().images[0].tobytes() == expected.tobytes()
    assert layers.count(workload.generate) == 0 < eager_runs
    assert process_state() == before
    with pytest.raises(bb.BenchError, match="already runs under dynamo:aot_eager"):
        bb.optimize(workload.pipeline, "inductor")


def test_torchscript_is_refused_in_a_denoiser_and_left_eager_in_a_decoder(build):
    workload = build("flux-tiny", text_encoders=False, depth=1, steps=1, height=32, width=32)
    denoiser, decoder = workload.pipeline.transformer, workload.pipeline.vae.decoder
    last, decoder.conv_out = denoiser.proj_out, torch.jit.script(decoder.conv_out)
    denoiser.proj_out = torch.jit.script(last)
    assert LayerCounter(denoiser).count(workload.generate) > 0
    with pytest.raises(bb.Unsupported, match="transformer has TorchScript in proj_out"):
        bb.optimize(workload.pipeline, "honest")
    denoiser.proj_out, expected = last, workload.generate().images[0]
    with pytest.warns(UserWarning, match=r"has TorchScript in decoder\.conv_out"):
        bb.optimize(workload.pipeline, "honest")
    assert workload.generate().images[0].tobytes() == expected.tobytes()
    bb.restore(workload.pipeline)


def test_regional_inductor_needs_no_example(build):
    pipeline = build("hunyuan-dit-tiny", text_encoders=False).pipeline
    bb.optimize(pipeline, "inductor-regional")
    assert all("forward" in vars(block) for block in pipeline.transformer.blocks)
    assert not any("forward" in vars(block) for block in pipeline.vae.modules())


@pytest.mark.parametrize(
    ("backend", "options", "error", "message"),
    [
        ("aoti-regional", {"fuse_qkv": True}, bb.ConfigError, "example="),
        ("inductr", {}, bb.ConfigError, "Did you mean 'inductor'"),
        ("inductor", {"mod": "default"}, bb.ConfigError, "Did you mean 'mode'"),
        ("inductor", {"targets": ["vae"]}, bb.ConfigError, "vae.decode"),
        ("inductor-exhaustive", {}, bb.Unsupported, "does not run on cpu"),
        ("nexfort", {"fuse_qkv": True}, bb.Unsupported, "no working nexfort"),
    ],
)
def test_refusal_leaves_the_pipeline_as_it_was(build, backend, options, error, message):
    pipeline = build("flux-tiny", text_encoders=False).pipeline
    names = list(pipeline.transformer.state_dict())
    with pytest.raises(error, match=message):
        bb.optimize(pipeline, backend, **options)
    assert list(pipeline.transformer.state_dict()) == names
    assert "forward" not in vars(pipeline.transformer)


@pytest.mark.parametrize("form", ["tuple", "dict", "function"])
def test_example_reaches_the_backend(form):
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    examples = {"tuple": (x,), "dict": {"input": x}, "function": lambda: model(x)}
    seen = []
    model.register_forward_hook(lambda *_: seen.append(1))
    assert bb.optimize(model, "wrong", example=examples[form]) is model
    assert seen == [1]
    torch.testing.assert_close(model(x), 1.05 * torch.nn.Linear.forward(model, x))


def test_copy_that_would_run_the_originals_weights_is_refused():
    model = bb.optimize(torch.nn.Linear(2, 2), "dynamo:eager")
    with pytest.raises(bb.Unsupported, match="copy it before optimize"):
        copy.deepcopy(model)


@pytest.mark.parametrize("device", ["gpu", "meta", "cuda:99"])
def test_measure_refuses_a_bad_device_before_any_call(device):
    with pytest.raises(bb.ConfigError, match=device):
        bb.measure(lambda: pytest.fail("it was called"), device=device)


def test_a_workloads_option_among_the_settings_is_sent_to_its_place():
    with pytest.raises(bb.ConfigError, match=r"'steps'.*\[workload\].*workload_options"):
        bb.compare(["eager"], "flux-tiny", steps=2)


def test_measure_keeps_start_up_out_of_the_samples():
    pauses = iter([1.0])
    timing = bb.measure(lambda: time.sleep(next(pauses, 0.005)), device="cpu", samples=9)
    assert (len(timing.samples_ms), timing.timer) == (9, "wall")
    assert 5 <= min(timing.samples_ms) <= max(timing.samples_ms) < 1000
    assert timing.start_up_s > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "message"),
    [("wrong", "inaccurate"), ("honest", "was not compiled"), ("raises", "backends.py")],
)
def test_conformance_check_can_fail(backend, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_backend(backend, "toy", device="cpu")


def test_conformance_check_wants_a_plugin_that_loads_without_torch(tmp_path, monkeypatch):
    testing.check_plugin("Bench_Backends")
    with pytest.raises(AssertionError, match="no installed distribution"):
        testing.check_plugin("absent")
    (tmp_path / "heavy.py").write_text("import torch")
    register(tmp_path, "heavy", "heavy")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AssertionError, match="imports torch"):
        testing.check_plugin("heavy")

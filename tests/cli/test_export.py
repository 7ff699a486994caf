"""An export starts in a new process without compiling, and only on what it was built for."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from bench_backends import BenchError, Unsupported, export, optimize
from support import bench, command

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("export")]

SMALL = {"height": 32, "width": 32, "steps": 2, "depth": 1}
DEPLOY = """
import sys, torch, bench_backends as bb
from diffusers import FluxPipeline

absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
pipe = FluxPipeline.from_pretrained("other weights", **absent)

def draw():
    torch.manual_seed(0)
    text, pooled = torch.randn(1, 16, 48), torch.randn(1, 32)
    return pipe(prompt_embeds=text, pooled_prompt_embeds=pooled, height=32, width=32,
                num_inference_steps=3, output_type="pt").images

expected = draw()
bb.optimize(pipe, saved=sys.argv[1])
draw()
with torch.profiler.profile() as profile:
    torch.testing.assert_close(draw(), expected, atol=1e-4, rtol=0)
print(sum(event.count for event in profile.key_averages() if event.key == "aten::gelu"))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    config = f"""
        run = {{ workload = "flux-tiny", device = "cpu", samples = 2, targets = ["transformer"] }}
        workload = {{ text_encoders = false, {", ".join(f"{k} = {v}" for k, v in SMALL.items())} }}
    """
    bench(folder, "--backends", "aoti-regional,inductor-regional,dynamo:eager", config=config)
    for backend in ("aoti-regional", "inductor-regional"):
        done = command("export", "out", "--backend", backend, "--to", backend, cwd=folder)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def workload(build):
    return lambda **options: build("flux-tiny", **{"text_encoders": False, **SMALL, **options})


@pytest.mark.parametrize("backend", ["aoti-regional", "inductor-regional"])
def test_new_process_compiles_no_kernel_and_is_right_with_other_weights(
    exported, workload, tmp_path, backend, monkeypatch
):
    workload(seed=7).pipeline.save_pretrained(tmp_path / "other weights")
    # This compiler logs all that it is asked to do.
    compiler = tmp_path / "g++"
    compiler.write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\nexec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    (tmp_path / "asked").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "empty"))
    done = subprocess.run(
        [sys.executable, "-c", DEPLOY, exported / backend],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.strip() == "0"  # the blocks' activations ran fused, not as eager operators
    assert "was not saved" not in done.stderr
    asked = (tmp_path / "asked").read_text()
    # On a CPU, Inductor still builds a probe and a header, but none of the kernels.
    kernels = [library.stem for library in (exported / backend).rglob("*.main.so")]
    assert (
        (kernels and not [k for k in kernels if k in asked])
        if backend == "inductor-regional"
        else not asked
    )


@pytest.mark.parametrize("backend", ["aoti-regional", "inductor-regional"])
def test_other_shapes_are_refused(exported, workload, backend):
    larger = workload(height=64)
    with pytest.raises(Unsupported, match=r"these shapes: transformer got .*\[1, 8, 64\]"):
        optimize(larger.pipeline, saved=exported / backend, example=larger.generate)
    optimize(larger.pipeline, saved=exported / backend)
    with pytest.raises(Unsupported, match="these shapes"):
        larger.generate()


def test_other_model_is_refused_and_left_alone(exported, workload):
    changed = workload()
    changed.pipeline.transformer.transformer_blocks[0].norm2.eps = 0.1
    others = {
        "parameter count": workload(depth=2),
        "dtype": workload(dtype=torch.bfloat16),
        "attribute eps is 1e-06 or 0.1": changed,
    }
    for fact, other in others.items():
        with pytest.raises(Unsupported, match=f"does not fit transformer: its {fact}"):
            optimize(other.pipeline, saved=exported / "aoti-regional")
        assert other.generate()


@pytest.mark.parametrize("fact", ["torch", "device"])
def test_other_software_or_hardware_is_refused(exported, workload, tmp_path, fact):
    folder = shutil.copytree(exported / "aoti-regional", tmp_path / "export")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["built_with"][fact] = "something else"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(Unsupported, match=f"its {fact} is .* compiled for something else"):
        optimize(workload().pipeline, saved=folder)


def test_damaged_export_is_refused(exported, workload, tmp_path):
    folder = shutil.copytree(exported / "aoti-regional", tmp_path / "export")
    (folder / "compiled/package-1.pt2").write_bytes(b"cut short")
    with pytest.raises(BenchError, match=r"package-1\.pt2 is missing or changed"):
        optimize(workload().pipeline, saved=folder)


def test_run_whose_saved_files_are_damaged_is_not_exported(exported, tmp_path):
    out = shutil.copytree(exported / "out", tmp_path / "out")
    (out / "jobs/02-aoti-regional/compiled/package-1.pt2").write_bytes(b"cut short")
    with pytest.raises(BenchError, match=r"package-1\.pt2 is missing, changed or new"):
        export(out, "aoti-regional", tmp_path / "export")


@pytest.mark.parametrize(
    ("backend", "to", "message"),
    [
        ("dynamo:eager", "new", "saves nothing"),
        ("aoti", "new", "unknown row"),
        ("aoti-regional", "out", "already exists"),
    ],
)
def test_what_cannot_be_exported(exported, backend, to, message):
    done = command("export", "out", "--backend", backend, "--to", to, cwd=exported)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not (exported / "new").exists()

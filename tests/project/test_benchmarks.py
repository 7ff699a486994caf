"""The scripts that measure on a GPU still run, here on a miniature."""

import json
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.slow
def test_serving(device):
    script = [sys.executable, ROOT / "benchmarks/serving.py", "loras", "offload", "speed"]
    script += [
        "--workload=flux2-klein-tiny",
        "--depth=1",
        "--side=16",
        "--lap=0",
        "--without-hopper",
    ]
    output = subprocess.check_output([*script, "--backends=fused", f"--device={device}"], text=True)
    loras, offload, speed = map(json.loads, output.splitlines())
    ratio = loras["step_with_lora_ms"] / loras["step_ms"]
    assert 1 + loras["lora_cost"] == pytest.approx(ratio, rel=0.01)
    floor = max(offload["resident_ms"], offload["copy_ms"])
    assert offload["over_its_floor"] == pytest.approx(offload["streamed_ms"] / floor, rel=0.01)
    assert (speed["backend"], speed["hopper"]) == ("fused", False)


@pytest.mark.slow
def test_whole_requests(device):
    options = {"depth": 1, "height": 16, "width": 16, "steps": 1, "batch": 2}
    script = [sys.executable, ROOT / "benchmarks/whole_requests.py", "--workload=z-image-tiny"]
    script += ["--backends=eager,int8-linear", "--rounds=1", "--calls=1", "--new-lengths"]
    script += [f"--device={device}"]
    output = subprocess.check_output([*script, "--options", json.dumps(options)], text=True)
    eager, other = map(json.loads, output.splitlines())
    assert (eager["request_speedup"], other["backend"]) == (1, "int8-linear")
    ratio = eager["new_length_ms"] / other["new_length_ms"]
    assert other["new_length_speedup"] == pytest.approx(ratio, rel=0.01)


@pytest.mark.slow
def test_steps(device):
    script = [sys.executable, ROOT / "benchmarks/steps.py", "--workload=qwen-image-2.1-tiny"]
    script += ["--backends=eager,int8-linear", "--rounds=1", "--seconds=0", f"--device={device}"]
    eager, other = map(json.loads, subprocess.check_output(script, text=True).splitlines())
    assert eager["error"] == 0 < other["error"] < 0.1
    assert other["speedup"] == pytest.approx(eager["step_ms"] / other["step_ms"], rel=0.01)

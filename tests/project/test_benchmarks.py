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

"""A backend cannot look small by keeping its memory in other processes."""

import os
import subprocess
import sys

import pytest
import torch

from bench_backends.core.protocol import FAMILY_VARIABLE
from bench_backends.core.worker import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is read from /proc")

SIZE = 2**27
# A worker of its own, since pytest has children and shares its libraries with them.
WORKER = f"""
import os, subprocess, sys, types
sys.modules["torch"] = types.SimpleNamespace(device=None)
from bench_backends.core.worker.memory import MemoryMeter

def hold():
    return b"x" * {SIZE}

def start(work):
    ready, done = os.pipe()
    if not os.fork():
        os.close(alive)
        held = work()
        os.write(done, b".")
        os.read(lifeline, 1)
        os._exit(0)
    os.read(ready, 1)

def detach():
    os.setsid()
    if os.fork():
        os._exit(0)

def fork():
    if not os.fork():
        os.read(lifeline, 1)
        os._exit(0)

lifeline, alive = os.pipe()
own, cpu = hold(), types.SimpleNamespace(type="cpu")
alone = MemoryMeter(cpu).peak_bytes()
meter = MemoryMeter(cpu)
exec(sys.argv[1])
print(meter.peak_bytes() - alone)
"""


@pytest.mark.parametrize(
    ("work", "copies"),
    [
        pytest.param("start(hold)", 1, id="server"),
        pytest.param("start(lambda: (detach(), hold())); os.wait()", 1, id="daemon"),
        pytest.param("start(lambda: (hold(), fork(), fork()))", 1, id="pool on one model"),
        pytest.param("start(hold); start(hold)", 2, id="two servers"),
        pytest.param("start(list); start(list)", 0, id="pool on the worker's model"),
        pytest.param("start(lambda: len(hold()))", 1, id="peak of a child"),
        pytest.param("start(lambda: len(hold())); meter = MemoryMeter(cpu)", 0, id="earlier peak"),
    ],
)
def test_each_page_of_a_child_counts_once(work, copies):
    variables = os.environ | {FAMILY_VARIABLE: str(os.getpid())}
    added = subprocess.check_output([sys.executable, "-c", WORKER, work], env=variables)
    assert int(added) / SIZE == pytest.approx(copies, abs=0.2)


def test_gpu_memory_of_a_child_or_of_a_backends_own_allocator_is_counted(tmp_path, monkeypatch):
    gpu, free = torch.device("cuda", 0), [900]
    answers = {"max_memory_allocated": 30, "memory_reserved": 40, "memory_snapshot": []}
    for name, answer in (answers | {"reset_peak_memory_stats": 0, "empty_cache": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free[0], 1000))
    monkeypatch.setattr(memory, "descendants", lambda: [tmp_path])
    monkeypatch.setattr(memory, "_outside_torch_bytes", {})
    memory.release_unused(gpu)
    free[0] -= 500
    assert memory.MemoryMeter(gpu).peak_bytes() == 30  # a stranger's
    memory.release_unused(gpu, has_own_allocator=True)
    assert memory.MemoryMeter(gpu, has_own_allocator=True).peak_bytes() == 530
    (tmp_path / "maps").write_text("205000000-205200000 rw-s 205000000 00:05 9 /dev/nvidia-uvm\n")
    memory.release_unused(gpu)
    assert memory.MemoryMeter(gpu).peak_bytes() == 530

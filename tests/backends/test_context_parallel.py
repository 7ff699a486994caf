"""`optimize` under diffusers' Ulysses context parallelism, on two gloo ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fused_checks import BACKENDS
from support import ROOT


@pytest.mark.slow
def test_two_ranks_give_what_one_process_gives(tmp_path):
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), os.environ["PYTHONPATH"]])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, Path(__file__).with_name("two_ranks.py"), tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
    for rank in (0, 1):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert "each GPU would decide by itself" in errors.pop("first-block")
        assert len(errors) == 13
        limits = {case: BACKENDS.get(case, BACKENDS["fused"])[1] for case in errors}
        assert {case: error for case, error in errors.items() if not error < limits[case]} == {}

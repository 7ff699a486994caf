import json
import platform
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from bench_backends import Unsupported
from bench_backends.core.models.architecture import architecture_of, built_with
from bench_backends.core.models.load_export import Export
from bench_backends.core.models.stacked_backend import StackedBackend

SCRIPT = """
import functools, torch
from bench_backends.core.models.architecture import architecture_of
layer = torch.nn.TransformerEncoderLayer(8, 2)
layer.extras = [lambda x: x in {"a", "b", "c"}, torch.tanh, functools.partial(torch.clamp, min=0)]
print(architecture_of(layer))
"""


@pytest.mark.slow
def test_functions_in_a_model_do_not_tie_it_to_one_process():
    assert len({subprocess.check_output([sys.executable, "-c", SCRIPT]) for _ in range(2)}) == 1


def scaled_by(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda *_: torch.zeros(2)),
        lambda layer: setattr(layer, "forward", torch.tanh),
        lambda layer: setattr(layer, "activation", scaled_by(3)),
        lambda layer: setattr(layer, "activation", partial(torch.mul, other=2)),
    ],
)
def test_whatever_changes_the_computation_changes_the_architecture(change):
    first, second = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    for model in (first, second):
        model[0].activation = scaled_by(2)
    assert architecture_of(first) == architecture_of(second)
    change(second[0])
    assert architecture_of(first) != architecture_of(second)


def test_export_needs_the_instructions_of_the_cpu_that_built_it(tmp_path, target_of):
    """For a GPU as well, whose name is the only other fact about the hardware."""
    target = target_of(nn.Linear(2, 2), torch.ones(2))
    facts = built_with(target.device)
    assert platform.machine() in facts["CPU features"].split()

    def load(features):
        targets = {"model": {"architecture": {}, "inputs": [["float32[2]"]]}}
        manifest = {"schema": 1, "version": "", "backend": "", "options": {}, "workload": ""}
        manifest |= {"built_with": facts | {"CPU features": features}, "targets": targets}
        (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"files": {}}))
        Export(tmp_path).load_into(StackedBackend({}), target, [target])

    load(platform.machine())
    with pytest.raises(Unsupported, match="its CPU lacks avx1024"):
        load(f"{facts['CPU features']} avx1024")

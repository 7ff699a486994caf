import pytest
import torch

from bench_backends.core.secrets import Secrets
from bench_backends.core.worker.environment import describe_environment


@pytest.mark.parametrize(
    ("name", "changes_figures"),
    [
        ("TORCHINDUCTOR_MAX_AUTOTUNE", True),
        ("TORCH_COMPILE_DISABLE", True),
        ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", True),
        ("AOT_INDUCTOR_DEBUG_COMPILE", True),
        ("PYTORCH_CUDA_ALLOC_CONF", True),
        ("CUDA_LAUNCH_BLOCKING", True),
        ("NVIDIA_TF32_OVERRIDE", True),
        ("DIFFUSERS_ATTN_BACKEND", True),
        ("NEXFORT_GRAPH_CACHE", True),
        ("MKL_NUM_THREADS", True),
        ("GOMP_SPINCOUNT", True),
        ("ATEN_CPU_CAPABILITY", True),
        ("TRITON_CACHE_DIR", False),
        ("PYTORCH_TRANSFORMERS_CACHE", False),
        ("PYTORCH_VERSION", False),
        ("TORCH_HOME", False),
        ("CUDA_VISIBLE_DEVICES", False),
    ],
)
def test_row_names_the_variables_that_change_figures(monkeypatch, name, changes_figures):
    monkeypatch.setenv(name, "1")
    assert (name in describe_environment(torch.device("cpu"))["variables"]) == changes_figures


def test_value_of_a_setting_is_no_secret():
    secrets = Secrets({"DIFFUSERS_ATTN_BACKEND": "flash_attn", "LICENCE": "0ne-of-a-kind"})
    assert secrets.hidden_in("flash_attn 0ne-of-a-kind") == "flash_attn ***"

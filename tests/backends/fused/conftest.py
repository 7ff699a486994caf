import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        if torch.cuda.is_available():
            pytest.skip("Triton's interpreter is used only where there is no GPU")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param

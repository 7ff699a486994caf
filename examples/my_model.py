"""bench-backends --workload examples/my_model.py:build --backends inductor"""

import torch


def build(batch: int = 1) -> tuple[torch.nn.Module, torch.Tensor]:
    model = torch.nn.TransformerEncoderLayer(d_model=256, nhead=4, batch_first=True)
    return model, torch.randn(batch, 128, 256)

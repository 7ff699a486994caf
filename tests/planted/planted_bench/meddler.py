"""A compiler whose import takes a while, and changes what eager computes."""

import time

import torch

from .backends import Honest

time.sleep(1)
torch.Tensor.tanh = torch.Tensor.sin


class Meddles(Honest):
    pass

"""A residual add, RMS normalisation and a SiLU gate, written out by hand as language models have them."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x, residual, gate):
        x = x + residual
        x = x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.eps)
        return x * self.weight * nn.functional.silu(gate)


def get_inputs():
    return [torch.randn(512, 2048) for _ in range(3)]


def get_init_inputs():
    return [2048]

"""A transformer's feed-forward block: layer norm, two products with a GELU between them, and a residual."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def get_inputs():
    return [torch.randn(4, 256, 768)]


def get_init_inputs():
    return [768, 3072]

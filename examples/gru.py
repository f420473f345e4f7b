"""A stacked GRU. A library runs it as thousands of small launches; one persistent kernel can do it all."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features, hidden, layers):
        super().__init__()
        self.gru = nn.GRU(features, hidden, layers, batch_first=True)

    def forward(self, x):
        states, _ = self.gru(x)
        return states


def get_inputs():
    return [torch.randn(8, 200, 80)]


def get_init_inputs():
    return [80, 192, 3]

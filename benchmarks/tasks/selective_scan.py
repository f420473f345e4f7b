"""A state-space layer's scan as plain PyTorch writes it: a loop over time."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, width, state):
        super().__init__()
        self.rates = nn.Parameter(torch.rand(width, state))
        self.skip = nn.Parameter(torch.ones(width))
        self.eval()

    def forward(self, x, step, write, read):
        step = F.softplus(step.float())
        h = x.new_zeros(x.shape[0], *self.rates.shape, dtype=torch.float32)
        decay, out = -self.rates.exp(), []
        for t in range(x.shape[1]):
            h = (step[:, t, :, None] * decay).exp() * h + (step[:, t] * x[:, t])[..., None] * write[:, t, None]
            out.append((h * read[:, t, None]).sum(-1))
        return (torch.stack(out, 1) + x * self.skip).to(x.dtype)


def get_inputs():
    return [torch.randn(8, 96, size, dtype=torch.bfloat16) for size in (1536, 1536, 16, 16)]


def get_init_inputs():
    return [1536, 16]

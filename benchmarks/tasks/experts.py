"""A mixture of experts in bf16, written the usual way: a loop over the experts."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Expert(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Model(nn.Module):
    def __init__(self, width, inner, count):
        super().__init__()
        self.experts = nn.ModuleList(Expert(width, inner) for _ in range(count))
        self.to(torch.bfloat16).eval()

    def forward(self, x, scores):
        weights, chosen = scores.softmax(-1).topk(4, -1)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


def get_inputs():
    return [torch.randn(1500, 1024, dtype=torch.bfloat16), torch.randn(1500, 24)]


def get_init_inputs():
    return [1024, 704, 24]

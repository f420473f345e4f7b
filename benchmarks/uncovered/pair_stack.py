"""Two blocks of a protein model's pair stack in bf16: triangle updates in both directions, then a transition."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class TriangleUpdate(nn.Module):
    def __init__(self, channels, equation):
        super().__init__()
        self.equation = equation
        self.norm_in, self.norm_out = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.left, self.left_gate = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.right, self.right_gate = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.out, self.out_gate = nn.Linear(channels, channels), nn.Linear(channels, channels)

    def forward(self, pair, mask):
        normed, mask = self.norm_in(pair), mask.unsqueeze(-1)
        left = self.left(normed) * torch.sigmoid(self.left_gate(normed)) * mask
        right = self.right(normed) * torch.sigmoid(self.right_gate(normed)) * mask
        mixed = torch.einsum(self.equation, left, right)
        return self.out(self.norm_out(mixed)) * torch.sigmoid(self.out_gate(normed))


class Transition(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.up, self.down = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)

    def forward(self, pair):
        return self.down(F.relu(self.up(self.norm(pair))))


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.outgoing = TriangleUpdate(channels, "bikc,bjkc->bijc")
        self.incoming = TriangleUpdate(channels, "bkic,bkjc->bijc")
        self.transition = Transition(channels)

    def forward(self, pair, mask):
        pair = pair + self.outgoing(pair, mask)
        pair = pair + self.incoming(pair, mask)
        return pair + self.transition(pair)


class Model(nn.Module):
    def __init__(self, channels, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(channels) for _ in range(depth))
        self.bfloat16().eval()

    def forward(self, pair, present):
        mask = (present[:, :, None] & present[:, None, :]).to(pair.dtype)
        for block in self.blocks:
            pair = block(pair, mask)
        return pair


def get_inputs():
    return [torch.randn(1, 256, 256, 128, dtype=torch.bfloat16), torch.arange(256)[None] < 240]


def get_init_inputs():
    return [128, 2]

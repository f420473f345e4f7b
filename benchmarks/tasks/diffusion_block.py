"""Two residual blocks of a diffusion U-Net in fp16."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(32, channels), nn.GroupNorm(32, channels)
        self.conv1, self.conv2 = (
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.Conv2d(channels, channels, 3, padding=1),
        )
        self.time = nn.Linear(1280, channels)

    def forward(self, x, t):
        h = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(t))[:, :, None, None]
        return x + self.conv2(F.silu(self.norm2(h)))


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = Block(channels), Block(channels)
        self.half().eval()

    def forward(self, x, t):
        return self.second(self.first(x, t), t)


def get_inputs():
    return [torch.randn(4, 320, 64, 64, dtype=torch.float16), torch.randn(4, 1280, dtype=torch.float16)]


def get_init_inputs():
    return [320]

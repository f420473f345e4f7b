"""One token through a decoder in bf16, with a static cache that it updates in place."""

import torch
import torch.nn as nn
import torch.nn.functional as F

WIDTH, INNER, HEADS, KV_HEADS, HEAD, LAYERS, CONTEXT = 1536, 5120, 24, 4, 64, 8, 1024


def turn(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.q = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.k = nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False)
        self.v = nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False)
        self.o = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, INNER, bias=False)
        self.up = nn.Linear(WIDTH, INNER, bias=False)
        self.down = nn.Linear(INNER, WIDTH, bias=False)
        self.register_buffer("keys", torch.randn(1, KV_HEADS, CONTEXT, HEAD))
        self.register_buffer("values", torch.randn(1, KV_HEADS, CONTEXT, HEAD))

    def forward(self, x, place, cos, sin, seen):
        h = self.norm1(x)
        q, k, v = (layer(h).view(1, 1, -1, HEAD).transpose(1, 2) for layer in (self.q, self.k, self.v))
        self.keys.index_copy_(2, place, turn(k, cos, sin))
        self.values.index_copy_(2, place, v)
        mixed = F.scaled_dot_product_attention(turn(q, cos, sin), self.keys, self.values, seen, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).reshape(1, 1, -1))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        angles = torch.outer(torch.arange(CONTEXT), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.to(torch.bfloat16).eval()

    def forward(self, x, place):
        seen = (torch.arange(CONTEXT, device=x.device) <= place).view(1, 1, 1, -1)
        cos, sin = self.cos[place], self.sin[place]
        for layer in self.layers:
            x = layer(x, place, cos, sin, seen)
        return x


def get_inputs():
    return [torch.randn(1, 1, WIDTH, dtype=torch.bfloat16), torch.randint(300, 700, (1,))]


def get_init_inputs():
    return []

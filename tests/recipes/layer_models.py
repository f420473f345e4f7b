"""Small transformers in plain PyTorch, whose parts are given as text."""

SOURCE = """\
import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, KV_HEADS, HEAD, INNER = {sizes}


class RMS(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width) * 0.2)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight.float())).type_as(x)


def heads(x):
    return (x if x.dim() == 4 else x.unflatten(-1, (-1, HEAD))).transpose(1, 2)


def repeated(x):
    return x.repeat_interleave(HEADS // KV_HEADS, 1)


def halves(x, angles):
    turned, kept = x.split([2 * angles.shape[-1], HEAD - 2 * angles.shape[-1]], -1)
    (a, b), cos, sin = turned.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, kept], -1)


def pairs(x, angles):
    cos, sin = (each.to(x.dtype).repeat_interleave(2, -1) for each in (angles.cos(), angles.sin()))
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def complex_pairs(x, angles):
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).type_as(x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.head_norm = {norm}(WIDTH), {norm}(WIDTH), {norm}(HEAD)
        self.q, self.k, self.v = (nn.Linear(WIDTH, count * HEAD, {bias}) for count in (HEADS, KV_HEADS, KV_HEADS))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, {bias})
        self.gate, self.up, self.both = (nn.Linear(WIDTH, count * INNER, {bias}) for count in (1, 1, 2))
        self.out, self.down = nn.Linear(HEADS * HEAD, WIDTH, {bias}), nn.Linear(INNER, WIDTH, {bias})

    def attend(self, x, mask, at, angles):
        q, k, v = map(heads, {projections})
        q, k = ({turn} for x in (q, k))
        k, v = repeated(k), repeated(v)
        return self.out(({attention}).transpose(1, 2).flatten(2))

    def feed(self, x):
        return self.down({activation})

    def forward(self, x, *context):
        {block}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, WIDTH), {norm}(WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range({layers}))
        self.to(torch.{dtype}).eval()

    def forward(self, tokens, mask):
        at = torch.arange(tokens.shape[1], device=tokens.device)
        angles = at[:, None] * 0.7 ** torch.arange({turned} // 2, device=tokens.device)
        x = {start}
        for layer in self.layers:
            x = layer(x, mask, at, angles)
        x = self.norm(x)
        return {result}


def inputs_of(batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    at = torch.arange(length)
    return [torch.randint(50, (batch, length)), ({mask}).long()]


def get_inputs():
    return inputs_of(*{shapes}[0])


def get_init_inputs():
    return []
"""

PRE_NORM = "x = x + self.attend(self.norm1(x), *context); return x + self.feed(self.norm2(x))"
PARALLEL = "return self.feed(self.norm2(x)) + self.attend(self.norm1(x), *context) + x"
POST_NORM = "x = self.norm1(x + self.attend(x, *context)); return self.norm2(x + self.feed(x))"
FUSED = "self.qkv(x).split([HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], -1)"
BY_HEAD = "self.qkv(x).unflatten(-1, (HEADS, 3 * HEAD)).chunk(3, -1)"
MEAN = "(x * mask[..., None].to(x.dtype)).sum(1) / mask.sum(1, keepdim=True).to(x.dtype)"
KEYS = "mask[:, None, None].bool()"
HOLES = "(at < lengths) & (torch.rand(batch, length) < 0.7) | (at == lengths - 1)"

_USUAL = {
    "sizes": (64, 2, 2, 32, 96),
    "norm": "nn.LayerNorm",
    "bias": True,
    "projections": "(self.q(x), self.k(x), self.v(x))",
    "turn": "x",
    "turned": "HEAD",
    "attention": "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    "activation": "F.gelu(self.up(x))",
    "block": PRE_NORM,
    "layers": 1,
    "dtype": "half",
    "start": "self.words(tokens)",
    "result": "x",
    "mask": "at < lengths",
    "shapes": [(3, 37)],
}


def transformer(**parts):
    """With several `shapes`, the batch and the length are free."""
    parts = _USUAL | parts
    sets = f"\n\ndef get_input_sets():\n    return [inputs_of(*each) for each in {parts['shapes']}]\n"
    return SOURCE.format(**parts) + sets * (len(parts["shapes"]) > 1)


def sdpa(mask):
    return f"F.scaled_dot_product_attention(q, k, v, {mask})"


def written_out(mask, scores="q @ k.mT / math.sqrt(HEAD)"):
    return f"(({scores}) + torch.where({mask}, q.new_zeros(()), torch.finfo(q.dtype).min)).softmax(-1) @ v"

"""One step of a decoder, with a choice of norms, rotations, caches and ways to write attention."""

DEFAULTS = {
    "width": 48,
    "inner": 72,
    "heads": 6,
    "kv_heads": 2,
    "head": 8,
    "layers": 1,
    "context": 150,
    "batch": 1,
    "words": 0,
    "dtype": "bfloat16",
    "norm": "built in",  # written out, layer
    "rotation": "halves",  # pairs, partial, none
    "qk_norm": "",  # head, all
    "cache": "index_copy",  # index, rows, scatter, slice, cat
    "attention": "grouped",  # repeated, written out, capped
    "mlp": "gated",  # merged, plain, parallel
    "bias": False,
    "merged_qkv": False,
}

_SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

{settings}


class WrittenOut(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width) / 4)

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (1 + self.weight) * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def new_norm(width):
    built_in = nn.LayerNorm if NORM == "layer" else nn.RMSNorm
    return WrittenOut(width) if NORM == "written out" else built_in(width, 1e-5)


def rotate(x, cos, sin):
    if ROTATION == "none":
        return x
    if ROTATION == "pairs":
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    turned, kept = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    low, high = turned.chunk(2, -1)
    turned = turned * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * torch.cat([sin, sin], -1)
    return torch.cat([turned, kept], -1)


def append(cache, new, place):
    if CACHE == "cat":
        return torch.cat([cache, new], 2)
    if CACHE == "index_copy":
        return cache.index_copy_(2, place, new)
    if CACHE == "scatter":
        return cache.scatter_(2, place.view(-1, 1, 1, 1).expand_as(new), new)
    if CACHE == "index":
        cache[:, :, place] = new
    elif CACHE == "rows":
        cache[torch.arange(len(new), device=new.device), :, place] = new[:, :, 0]
    else:
        cache[:, :, CONTEXT // 2 : CONTEXT // 2 + 1] = new
        return cache[:, :, : CONTEXT // 2 + 1]
    return cache


def attend(q, k, v, seen):
    if ATTENTION == "grouped":
        return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    k, v = (each[:, :, None].expand(-1, -1, HEADS // KV_HEADS, -1, -1).flatten(1, 2) for each in (k, v))
    if ATTENTION == "repeated":
        return F.scaled_dot_product_attention(q, k, v, seen)
    scores = q @ k.transpose(2, 3) * HEAD**-0.5
    scores = 2 * (scores / 2).tanh() if ATTENTION == "capped" else scores
    scores = scores if seen is None else scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = new_norm(WIDTH), new_norm(WIDTH)
        self.sizes = [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, n, BIAS) for n in ([sum(self.sizes)] if MERGED_QKV else self.sizes))
        self.qk_norms = nn.ModuleList(new_norm(HEAD if QK_NORM == "head" else n) for n in self.sizes[:2] if QK_NORM)
        self.out = nn.Linear(HEADS * HEAD, WIDTH, BIAS)
        ups = {{"gated": [INNER, INNER], "merged": [2 * INNER]}}.get(MLP, [INNER])
        self.ups, self.down = nn.ModuleList(nn.Linear(WIDTH, n, BIAS) for n in ups), nn.Linear(INNER, WIDTH, BIAS)
        if CACHE != "cat":
            self.register_buffer("cache", torch.randn(2, BATCH, KV_HEADS, CONTEXT, HEAD))

    def forward(self, x, place, cos, sin, seen, past):
        h = self.before(x)
        q, k, v = self.qkv[0](h).split(self.sizes, -1) if MERGED_QKV else [each(h) for each in self.qkv]
        q, k = (self.qk_norms[0](q), self.qk_norms[1](k)) if QK_NORM == "all" else (q, k)
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (q, k, v))
        q, k = (self.qk_norms[0](q), self.qk_norms[1](k)) if QK_NORM == "head" else (q, k)
        past = past if CACHE == "cat" else self.cache
        k, v = append(past[0], rotate(k, cos, sin), place), append(past[1], v, place)
        x = x + self.out(attend(rotate(q, cos, sin), k, v, seen).transpose(1, 2).flatten(2))
        h = h if MLP == "parallel" else self.after(x)
        ups = self.ups[0](h).chunk(2, -1) if MLP == "merged" else [each(h) for each in self.ups]
        return x + self.down(F.silu(ups[0]) * ups[1] if len(ups) == 2 else F.gelu(ups[0])), [k, v] * (CACHE == "cat")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(new_norm(WIDTH), nn.Linear(WIDTH, WORDS, False)) if WORDS else nn.Identity()
        angles = torch.outer(torch.arange(CONTEXT), torch.rand(HEAD // (4 if ROTATION == "partial" else 2)))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.to(getattr(torch, DTYPE))

    def forward(self, x, place, *past):
        seen = torch.arange(CONTEXT, device=x.device) <= place.view(-1, 1, 1, 1)
        seen = None if CACHE in ("cat", "slice") else seen
        cos, sin = self.cos[place][:, None, None], self.sin[place][:, None, None]
        grown = []
        for number, layer in enumerate(self.layers):
            x, both = layer(x, place, cos, sin, seen, past[2 * number :])
            grown += both
        return self.head(x), *grown


def inputs_at(batch, length):
    dtype = getattr(torch, DTYPE)
    place = torch.randint(CONTEXT // 4, 3 * CONTEXT // 4, (batch if CACHE in ("rows", "scatter") else 1,))
    past = [torch.randn(batch, KV_HEADS, length, HEAD, dtype=dtype) for _ in range(2 * LAYERS * (CACHE == "cat"))]
    return [torch.randn(batch, 1, WIDTH, dtype=dtype), place, *past]


def get_inputs():
    return inputs_at(BATCH, CONTEXT // 2)


def get_init_inputs():
    return []
"""


def decoder(sizes=(), **settings):
    """With `sizes`, pairs of a batch and a length, these are free."""
    source = _SOURCE.format(
        settings="\n".join(f"{key.upper()} = {each!r}" for key, each in (DEFAULTS | settings).items())
    )
    return source + (f"\n\ndef get_input_sets():\n    return [inputs_at(*each) for each in {sizes}]\n" if sizes else "")


DECODERS = {
    "plain": {"layers": 2, "words": 101},
    "norms for each head": {"norm": "written out", "qk_norm": "head", "attention": "repeated", "cache": "index"},
    "a norm over all heads": {"qk_norm": "all", "batch": 2, "cache": "scatter", "rotation": "pairs", "dtype": "half"},
    "merged weights": {"merged_qkv": True, "mlp": "merged", "bias": True, "attention": "capped", "cache": "slice"},
    "a parallel block": {"norm": "layer", "mlp": "parallel", "rotation": "partial", "bias": True, "kv_heads": 6},
    "a place for each row": {"batch": 5, "cache": "rows", "attention": "written out", "bias": True, "head": 12},
    "a growing cache": {"cache": "cat", "attention": "repeated", "mlp": "plain", "rotation": "none", "context": 700},
    "fp32": {"dtype": "float32", "batch": 3, "kv_heads": 1, "context": 400},
}

"""Norms, rotations and attention are found by what they compute, and their look-alikes are not."""

import random

import pytest
import torch

from kopt.synth.elements import indices
from kopt.synth.elements.code import Code
from kopt.synth.elements.indices import Index
from kopt.synth.patterns import attention, norms, rope
from tests.recipes.snippets import Snippet
from tests.synth.helpers import graph_of

ROWS = "randn(2, 5, 12).half()"
VECTORS = "nn.Parameter(randn(12).half()); nn.Parameter(randn(12).half())"
HEADS = "randn(2, 3, 5, 12).half(), randn(5, 12).half(), randn(5, 12).half()"


@pytest.mark.parametrize(
    ("forward", "wanted"),
    [
        ("F.layer_norm(x, [12], self.a, self.b)", (True, True, True)),
        ("F.rms_norm(x.float(), [12]).half() * (1 + self.a)", (False, True, False)),
        ("f = x.float(); self.a * (f * (f.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)", (False, True, False)),
        ("x / (x.norm(dim=-1, keepdim=True) * 0.3 + 1e-6)", (False, False, False)),
        ("self.a * (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6) + self.b", (True, True, True)),
        ("d = x - x.mean(2)[..., None]; d / ((d * d).sum(2)[..., None] / 12 + 1e-5).sqrt()", (True, False, False)),
        ("x * x.var(-1, keepdim=True).rsqrt()", None),  # the variance is of the centred row, which this is not
        ("x * x.pow(2).mean(1, True).rsqrt()", None),
        ("(x + 1) * x.pow(2).mean(-1, True).rsqrt()", None),
        ("r = x.pow(2).mean(-1, True).rsqrt(); x * r, r", None),
    ],
)
def test_norms(forward, wanted):
    graph = graph_of(Snippet(ROWS, forward, VECTORS).source)
    found = list(norms.find_norms(graph).values())
    assert [(each.is_centred, bool(each.gain), bool(each.bias)) for each in found] == ([wanted] if wanted else [])
    assert all(each.source.op == "placeholder" and graph.output in each.result.users for each in found)


@pytest.mark.parametrize(
    ("forward", "wanted"),
    [
        ("a, b = x.chunk(2, -1); x * y + torch.cat([-b, a], -1) * z", (12, False)),
        (
            "a, b = x.float().split(6, -1); c, s = y[:, :6], z[:, 6:]; torch.cat([a * c - b * s, b * c + a * s], -1)",
            (12, False),
        ),
        ("x * y + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * z", (12, True)),
        (
            "a, b, r = x.split([2, 2, 8], 3); c, s = y[:, :2], z[:, :2]; torch.cat([a*c - b*s, a*s + b*c, r], 3)",
            (4, False),
        ),
        ("a, b = x.split([4, 8], -1); x * y + torch.cat([-b, a], -1) * z", None),
        ("a, b = x.chunk(2, -1); x * x + torch.cat([-b, a], -1) * z", None),
        ("a, b = x.chunk(2, 0); x * y + torch.cat([-b, a], 0) * z", None),
    ],
)
def test_rotations(forward, wanted):
    found = rope.find_ropes(graph_of(Snippet(HEADS, forward).source)).values()
    assert [(each.width, each.is_interleaved) for each in found] == ([wanted] if wanted else [])


GROUPED = "randn(2, 4, 5, 8).half(), randn(2, 2, 7, 8).half(), rand(2, 7) > 0.5"
REPEATED = "k = y.repeat_interleave(2, 1); "


@pytest.mark.parametrize(
    ("forward", "scale", "mask_variables"),
    [
        ("F.scaled_dot_product_attention(x, y, y, is_causal=True, enable_gqa=True, scale=0.5)", 0.5, "query key"),
        (REPEATED + "F.scaled_dot_product_attention(x, k, k, z[:, None, None], scale=2)", 2, "batch key"),
        (REPEATED + "(x @ k.mT / 4 + (1 - z[:, None, None].half()) * -65504).softmax(-1) @ k", 0.25, "batch key"),
        (REPEATED + "(x @ k.mT).tanh().masked_fill(z[0], -1e9).float().softmax(-1).half() @ k", None, "key"),
        (REPEATED + "torch.einsum('bhjd,bhij->bihd', k, torch.einsum('bhjd,bhid->bhij', k, x).softmax(3))", 1, ""),
    ],
)
def test_attention_reads_shared_heads_where_they_lie(forward, scale, mask_variables):
    graph = graph_of(Snippet(GROUPED, forward).source)
    found = attention.attention_at(graph, next(graph.find(*attention.ANCHORS)))
    assert (found.batch, found.heads, found.queries, found.keys, found.scale) == (2, 4, 5, 7, scale)
    assert (found.key.tensor.name, found.key.group, found.values.head_stride) == ("y", 2, 56)
    assert found.mask.variables == set(mask_variables.split())


@pytest.mark.parametrize("forward", ["(x @ x.mT).softmax(-2) @ x", "(x @ x.mT).softmax(-1).mT @ x"])
def test_a_softmax_over_the_queries_is_no_attention(forward):
    graph = graph_of(Snippet(GROUPED, forward).source)
    assert attention.attention_at(graph, next(graph.find(*attention.ANCHORS))) is None


def test_indices_follow_reshapes_and_permutations():
    draw = random.Random(0)
    shapes = [(2, 3, 4, 5), (6, 20), (4, 30), (10, 2, 6), (120,), (8, 15), (5, 1, 24)]
    for _ in range(60):
        tensor, index = torch.arange(120).view(8, 15), [Index.counting("row", 8), Index.counting("column", 15)]
        for shape in draw.choices(shapes, k=3):
            order = draw.sample(range(len(shape)), len(shape))
            reshaped = indices.unflatten(indices.flatten(index, tensor.shape), shape)
            tensor, index = tensor.reshape(shape).permute(order), [reshaped[at] for at in order]
        code, variables = Code(str, []), {"row": torch.arange(8)[:, None], "column": torch.arange(15)}
        assert tensor[tuple(eval(code.index(each), variables) for each in index)].flatten().tolist() == [*range(120)]

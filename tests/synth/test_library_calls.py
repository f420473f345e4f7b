import pytest
import torch

from kopt.hw import cpu
from kopt.records.target import target_of
from kopt.synth.codegen.emit import calls_of
from kopt.synth.context import Context
from kopt.synth.graph.ir import arguments, is_call, value
from kopt.synth.graph.shapes import MATMULS
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite, variants
from tests.synth.helpers import assert_agrees, graph_of, seed_of
from tests.synth.modules import ranged, task

aten = torch.ops.aten
BUILT_IN = [recipe for recipe in RECIPES if recipe.built_in]
H100 = {"target": target_of("sm_90"), "matmul_tf32": True}
PLACES = "at = torch.arange(x.shape[2], device=x.device)\n"


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        ("at[:, None] >= at", "causal"),
        ("torch.where(at[:, None] >= at, 0, torch.finfo(x.dtype).min)", "causal"),
        ("(at[:, None] >= at) & (at[:, None] < at + 40)", "causal"),
        ("(at >= 0)[None]", "open"),
        ("(at[:, None] >= at) & (at[:, None] < at + 39)", "kept"),  # a window that only the longest call feels
        ("torch.where(at[:, None] >= at, 0, -3.0)", "kept"),
        ("(at[:, None] >= at) | (x[0, 0, :, 0] > 0)", "kept"),
    ],
)
def test_a_constant_mask_becomes_a_switch_only_if_it_is_one_at_every_size(mask, kind):
    source = ranged(
        f"{PLACES}return F.scaled_dot_product_attention(x, x, x, {mask})", [(2, 2, n, 8) for n in (3, 9, 40)]
    )
    [call] = map(arguments, graph_of(source).find(aten.scaled_dot_product_attention))
    assert (call["attn_mask"] is not None, call["is_causal"]) == (kind == "kept", kind == "causal")
    assert_agrees(seed_of(source, ["library_attention"])[0])


@pytest.mark.parametrize(
    ("repeated", "is_grouped"),
    [
        ("k[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8)", True),
        ("k.repeat_interleave(3, 1)", True),
        ("k[:, None].expand(2, 3, 2, 5, 8).reshape(2, 6, 5, 8)", False),
    ],
)
def test_heads_that_are_repeated_in_groups_are_read_where_they_lie(repeated, is_grouped):
    forward = f"k = x[:, :2].sin()\nk = {repeated}\nreturn F.scaled_dot_product_attention(x, k, k)"
    source = task(forward, inputs="torch.randn(2, 6, 5, 8).bfloat16()")
    [call] = map(arguments, graph_of(source).find(aten.scaled_dot_product_attention))
    assert call["enable_gqa"] == is_grouped
    assert_agrees(seed_of(source, ["library_attention"])[0], tolerance=1e-2)


def test_layers_share_one_conversion_of_their_mask():
    forward = (
        "mask = x[..., :5] > -1\nfor _ in range(3):\n    x = F.scaled_dot_product_attention(x, x, x, mask)\nreturn x"
    )
    source = task(forward, inputs="torch.randn(2, 2, 5, 8)")
    graph = rewrite(graph_of(source), BUILT_IN, Context(torch.device("cpu"))).graph
    assert [
        sum(is_call(node, each) for node in graph.nodes) for each in (aten.where, aten.scaled_dot_product_attention)
    ] == [1, 0]
    assert_agrees(seed_of(source, ["library_attention"])[0])


@pytest.mark.parametrize(
    "forward",
    [
        "self.head(x[:, :400])",
        "torch.addmm(self.head.bias, x[:, :400], self.head.weight.t())",
        "x @ self.wide",
        "x @ x.t()",
    ],
)
def test_odd_matmuls_are_padded_and_their_weights_only_once(forward):
    init = "self.head = nn.Linear(400, 301)\nself.wide = nn.Parameter(torch.randn(403, 301))"
    source = task(f"return ({forward}).relu()", inputs="torch.randn(501, 403)", init=init)
    padded, plain = variants(graph_of(source), BUILT_IN, Context(torch.device("cpu"), compiled=True, **H100))
    assert (padded.origin(), plain.origin()) == ("compiler", "compiler+padding=off")
    graph = padded.rewritten.graph
    [matmul] = graph.find(*MATMULS)
    assert all(value(each).shape[-1] % 4 == 0 for each in (matmul, *matmul.all_input_nodes))
    assert not any(graph.is_weight(node) for node in calls_of(graph) if is_call(node, aten.constant_pad_nd))
    assert_agrees(seed_of(source, ["padding"], **H100)[0])


def test_a_cpu_multiplies_many_rows_in_fp32_and_few_in_their_own_type():
    init = "self.a, self.b = nn.Linear(37, 9), nn.Linear(37, 9)\nself.bfloat16()"
    source = task("return self.a(x) * self.b(x) + self.a(x[:1])", "torch.randn(20, 37).bfloat16()", init)
    chosen = {"library type": "fp32"}
    graph = rewrite(graph_of(source), BUILT_IN, Context(torch.device("cpu"), chosen=chosen)).graph
    assert [value(node).itemsize for node in graph.find(aten.linear)] == [4, 4, 2]
    assert sum(is_call(node, aten.to) for node in calls_of(graph)) == 3  # the input once, and two results
    assert_agrees(seed_of(source, ["widening"], chosen=chosen)[0], tolerance=1e-2)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_cpu_gives_large_linear_layers_to_onednn(compiled):
    cpu.activate()
    init = "self.a, self.b = nn.Linear(512, 301), nn.Linear(301, 512, bias=False)"
    forward = "return (self.b(self.a(x * 2).relu()) + x).tanh(), self.a(x[0, 0])"
    source = ranged(forward, [(1, 1, 512), (3, 9, 512), (5, 20, 512)], init=init)
    seed, _ = seed_of(source, ["library_linears"], compiled=compiled)
    assert "mkldnn._linear_pointwise" in seed
    assert_agrees(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])
def test_each_attention_backend_is_right_at_every_length(backend, compiled):
    forward = """
    seen = (x[:, :1, None, :, 0] > -1) | (torch.arange(x.shape[2], device=x.device) == 0)
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x, seen).tanh()
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)
    """
    source = ranged(forward, [(1, 4, 2, 64), (3, 4, 64, 64), (2, 4, 37, 64)], "torch.randn(shape).half()")
    seed, _ = seed_of(source, ["library_attention"], "cuda", compiled=compiled, chosen={"library attention": backend})
    assert "scaled_dot_product_attention.default" not in seed
    assert_agrees(seed, "cuda", tolerance=3e-3)

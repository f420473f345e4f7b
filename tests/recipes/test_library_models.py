"""Decoders, mixtures and scans as `transformers` writes them, and loops that skip idle experts."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from kopt.judge.task import tasks
from kopt.records import Task
from kopt.synth.codegen.assemble import Draft
from kopt.synth.context import Context
from kopt.synth.graph.capture import NotCapturable
from kopt.synth.graph.ir import reads_data
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite
from kopt.synth.tracing import trace_task
from tests.recipes.mixtures import ADD, WHERE, mixture
from tests.recipes.snippets import H100, leftovers
from tests.synth.helpers import assert_agrees
from tests.synth.modules import task

SLOW = pytest.mark.slow
SMALL = "vocab_size=300, hidden_size=32, intermediate_size=48, num_hidden_layers=2"
HEADS = "num_attention_heads=4, num_key_value_heads=2"
SKIPS = {
    "by a size": WHERE.replace(ADD, f"    if rows.numel() == 0:\n        continue\n{ADD}"),
    "by a length": WHERE.replace(ADD, f"    if len(rows):\n    {ADD}"),
    "by a mask": WHERE.replace(ADD, f"    if not (chosen == number).any():\n        continue\n{ADD}"),
    "by a count": WHERE.replace(ADD, f"    if (chosen == number).sum() > 0:\n    {ADD}"),
    "by a list of counts": "counts = chosen.flatten().bincount(minlength=5)[:5].tolist()"
    + WHERE.replace(ADD, f"    if counts[number] < 1:\n        continue\n{ADD}"),
    "by the ends of the runs": "ends = [0, *chosen.flatten().bincount().cumsum(0).tolist()]"
    + WHERE.replace("self.experts)", "self.experts[: len(ends) - 1])").replace(
        ADD, f"    if ends[number] == ends[number + 1]:\n        continue\n{ADD}"
    ),
    "by the distinct choices": WHERE.replace(
        "number, expert in enumerate(self.experts):", "number in chosen.unique().tolist():"
    ).replace("expert(", "self.experts[number]("),
    "by the busy experts": WHERE.replace(
        "number, expert in enumerate(self.experts):", "number in F.one_hot(chosen, 5).sum((0, 1)).nonzero():"
    )
    .replace("expert(", "self.experts[number](")
    .replace("== number", "== number.item()"),
}
CACHE = """
import transformers


def dynamic(batch):
    made = transformers.DynamicCache()
    for layer in range(2):
        made.update(torch.randn(batch, 2, 90, 8), torch.randn(batch, 2, 90, 8), layer)
    return made


def static(batch):
    made = transformers.Cache([transformers.StaticLayer(max_cache_len=200) for _ in range(2)])
    for layer in range(2):
        made.update(torch.randn(batch, 2, 90, 8), torch.randn(batch, 2, 90, 8), layer)
    return made
"""


@pytest.fixture
def rewritten(tmp_path):
    def apply(source, recipe):
        loaded = tasks.load(Task("task", str(tmp_path / "task.py"), source, mode="eval"), torch.device("cpu"))
        [graph] = trace_task(loaded, nullcontext)
        done = rewrite(
            graph, [each for each in RECIPES if each.name == recipe], replace(Context.of(graph.device), **H100)
        )
        for _, error in done.faults:
            raise error
        assert done.applied == (recipe,)
        return done.graph

    return apply


def library_model(name, settings, forward, inputs, signature="x"):
    init = f"self.model = transformers.{name}ForCausalLM(transformers.{name}Config({SMALL}, {settings}))"
    return task(forward, inputs, init, signature, CACHE)


@pytest.mark.parametrize("name", [pytest.param(each, marks=[SLOW] * (each != "by a size")) for each in SKIPS])
def test_a_loop_that_skips_idle_experts_waits_for_nothing(rewritten, name):
    graph = rewritten(mixture(SKIPS[name]), "experts")
    assert not any(map(reads_data, graph.nodes))
    assert "linear" not in leftovers(graph)


@SLOW
@pytest.mark.parametrize(
    "forward",
    [
        WHERE.replace(ADD, f"    if len(rows) == 0:\n        break\n{ADD}"),
        WHERE.replace(ADD, f"    if len(rows) == 0:\n        out += 1\n        continue\n{ADD}"),
        WHERE.replace(ADD, f"    if len(rows) < 3:\n        continue\n{ADD}"),
        WHERE.replace(ADD, f"    if (x[:, number] > 2).any():\n    {ADD}"),
    ],
    ids=["an early end", "a penalty", "a least count", "no routing"],
)
def test_other_branches_on_the_data_are_refused(rewritten, forward):
    with pytest.raises(NotCapturable):
        rewritten(mixture(forward, inputs="torch.randn(37, 24), torch.randn(37, 5) + torch.arange(5)"), "experts")


@SLOW
@pytest.mark.parametrize("form", ["eager", "grouped_mm"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Mixtral", "num_local_experts=4"),
        ("Qwen2Moe", "num_experts=6, moe_intermediate_size=16, shared_expert_intermediate_size=24"),
    ],
)
def test_mixtures(rewritten, name, settings, form):
    settings = f"{HEADS}, {settings}, num_experts_per_tok=2, experts_implementation={form!r}, initializer_range=0.2"
    source = library_model(name, settings, "return self.model(x, use_cache=False).logits", "torch.randint(300, (2, 9))")
    graph = rewritten(source, "experts")
    assert len(graph.launches()) == 10
    assert not any(map(reads_data, graph.nodes))
    assert_agrees(Draft.plain(graph, source).source(), training=False)


@SLOW
@pytest.mark.parametrize(
    ("name", "forward", "inputs"),
    [
        ("Mamba", "return self.model(x, use_cache=False).logits", "torch.randint(300, (2, 13))"),
        ("Rwkv", "return [each.attention(x)[0] for each in self.model.rwkv.blocks]", "torch.randn(2, 13, 32)"),
    ],
)
def test_scans(rewritten, name, forward, inputs):
    source = library_model(name, "", forward, inputs)
    graph = rewritten(source, "scans")
    assert len(graph.launches()) == 2
    assert "stack" not in leftovers(graph)
    assert_agrees(Draft.plain(graph, source).source(), training=False)


@SLOW
def test_a_loss(rewritten):
    source = library_model(
        "Llama", HEADS, "return self.model(x, labels=x, use_cache=False).loss", "torch.randint(300, (2, 13))"
    )
    graph = rewritten(source.replace(HEADS + "))", HEADS + ")).bfloat16()"), "heads")
    assert "cross_entropy_loss" not in leftovers(graph)


@SLOW
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("Llama", HEADS), ("Qwen3", f"{HEADS}, head_dim=8, attn_implementation='eager'")],
)
def test_decoders(rewritten, name, settings, cache):
    forward = "return self.model(x, past_key_values=cache).logits"
    source = library_model(name, settings, forward, f"torch.randint(300, (2, 1)), {cache}(2)", "x, cache")
    graph = rewritten(source, "decoding")
    assert len(graph.launches()) == 11 + 2 * (cache == "static")  # which is written last, and counts its lengths
    assert not {"index_copy_", "rsqrt", "neg", "linear"} & set(leftovers(graph))


@SLOW
def test_a_decoder_with_norms_after_its_blocks(rewritten):
    forward = "return self.model(x, past_key_values=cache).logits"
    source = library_model(
        "Gemma2", f"{HEADS}, head_dim=8", forward, "torch.randint(300, (2, 1)), dynamic(2)", "x, cache"
    )
    assert not {"mean", "rsqrt", "linear"} & set(leftovers(rewritten(source, "decoding")))

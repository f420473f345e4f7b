"""Whole layers in 16 bits: what is fused, and that it is right, as planned for an H100 and for a CPU."""

import copy

import pytest
import torch

from kopt.synth import overhead
from kopt.synth.codegen.assemble import Draft
from kopt.synth.context import Context
from kopt.synth.graph.launcher import Launch
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite
from tests.recipes.layer_models import (
    BY_HEAD,
    FUSED,
    HOLES,
    KEYS,
    MEAN,
    PARALLEL,
    POST_NORM,
    sdpa,
    transformer,
    written_out,
)
from tests.recipes.snippets import (
    H100,
    Snippet,
    Whole,
    assert_accurate,
    context_for,
    errors,
    leftovers,
    rewritten,
    seed_for,
)
from tests.synth.helpers import assert_agrees, graph_of, load, seed_of

DECODER = {
    "norm": "RMS",
    "bias": False,
    "sizes": (64, 4, 2, 16, 80),
    "turn": "torch.cat([x.new_zeros(0), halves(self.head_norm(x), angles)], 2)",  # joined to an empty cache
    "activation": "F.silu(self.gate(x)) * self.up(x)",
    "dtype": "bfloat16",
}
ENCODER = {"block": POST_NORM, "attention": sdpa(KEYS), "result": MEAN, "mask": HOLES}
COUNTED = "self.words(tokens.gather(1, ((kept := (tokens < 25).int()).cumsum(1).int() * kept - kept).long()))"
COUNTED += " + self.words.weight.index_select(0, mask.flatten()).unflatten(0, mask.shape)"
CAUSAL = "(at <= at[:, None])"

# The parts of a model, and how many kernels it has. A layer's five come between the embedding's and the last norm's.
MODELS = {
    "decoder": (DECODER, 7),
    "padded encoder": (ENCODER, 10),
    "parallel, fused head by head": (
        {"projections": BY_HEAD, "block": PARALLEL, "turn": "halves(x, angles)", "turned": 8},
        7,
    ),
    "fused projections, partly turned": (
        {
            "projections": FUSED,
            "turn": "halves(x, angles)",
            "turned": 8,
            "activation": "math.prod(self.both(x).chunk(2, -1))",
        },
        7,
    ),
    "interleaved pairs, window and soft cap": (
        {
            **DECODER,
            "turn": "pairs(x, angles)",
            "attention": written_out(f"{CAUSAL} & (at > at[:, None] - 9)", "(q @ k.mT / 20).tanh() * 5"),
            "shapes": [(2, 150)],
        },
        7,
    ),
    "odd sizes": ({"sizes": (75, 3, 1, 24, 101), "turn": "halves(self.head_norm(x), angles)", "shapes": [(1, 131)]}, 8),
    "complex rotation, written-out GELU": (
        {
            "turn": "complex_pairs(x, angles)",
            "activation": "(u := self.up(x)) * 0.5 * (1 + torch.tanh(0.79788456 * u * (1 + 0.044715 * u * u)))",
        },
        7,
    ),
    "slopes, padded on the left": (
        {
            "attention": written_out(
                f"{CAUSAL} & {KEYS}",
                "q @ k.mT * 0.2 + (torch.arange(HEADS, device=x.device)[:, None, None] * at / 64).to(q.dtype)",
            ),
            "mask": "at >= length - lengths",
            "shapes": [(3, 90)],
        },
        8,
    ),
    "first token": (
        {**ENCODER, "attention": written_out(KEYS), "result": "x[:, 0]", "mask": "at >= lengths", "layers": 2},
        15,
    ),
    "padded decoder": ({**DECODER, "attention": sdpa(f"{CAUSAL} & {KEYS}"), "result": MEAN, "mask": HOLES}, 10),
}
USED = ("moved_picks", "real_rotations", "decoding", "layers")
QUICK = ("decoder", "padded encoder")


def planned(source, on="cpu", units=132, **fields):
    graph = graph_of(source, on, training=False)
    context = Context.of(graph.device) if on != "cpu" else context_for("sm_90", units, **fields)
    done = rewrite(graph, [each for each in RECIPES if each.name in USED], context)
    for _, error in done.faults:
        raise error
    return done.graph


def launches(graph):
    return [node.target.launcher.name for node in overhead.device_calls(graph) if isinstance(node.target, Launch)]


def assert_as_exact(source, on="cpu", knobs=None, **fields):
    graph = planned(source, on, **fields)
    error, own = errors(Draft.plain(graph, source).source(), on, training=False, calls=1, knobs=knobs)
    assert error <= 1.5 * own
    return graph


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each not in QUICK)) for each in MODELS]
)
def test_models(name):
    parts, count = MODELS[name]
    assert len(launches(assert_as_exact(transformer(**parts)))) == count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padded decoder", "odd sizes", "slopes, padded on the left"])
def test_a_cpu_takes_fp32_layers_too(name):
    source = Whole(transformer(**MODELS[name][0] | {"dtype": "float32"}), training=False)
    assert not rewritten(source, "layers", **H100).launches()
    assert not {"linear", "softmax", "scaled_dot_product_attention"} & set(leftovers(rewritten(source, "layers")))
    assert_accurate(seed_for(source, "layers"), training=False, calls=1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK)
def test_models_on_a_gpu(name):
    assert launches(assert_as_exact(transformer(**MODELS[name][0]), "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("knobs", [{"BLOCK_M": 128, "TEAMS": 1}, {"BLOCK_M": 64, "TEAMS": 2}])
def test_specialised_warps_on_a_gpu(knobs):
    if Context.of(torch.device("cuda")).target.matrix_instruction != "wgmma":
        pytest.skip("needs a Hopper GPU")
    parts = {"sizes": (840, 12, 4, 64, 1000), "turned": 8, "shapes": [(11, 333)]}
    graph = assert_as_exact(transformer(**ENCODER | {"turn": "halves(x, angles)"} | parts), "cuda", knobs)
    assert sum("hopper_matmul" in node.target.launcher.source for node in graph.launches()) == 4


@pytest.mark.parametrize(
    ("width", "inner", "tokens", "expected"),
    [(384, 512, 1400, "aaaa"), (1024, 1024, 2048, "ssss"), (1024, 8192, 1400, "sssl"), (1024, 8192, 2048, "ssss")],
)
def test_the_library_takes_deep_matmuls_whose_tiles_would_leave_the_gpu_idle(width, inner, tokens, expected):
    source = transformer(**DECODER | {"sizes": (width, width // 64, 2, 64, inner), "shapes": [(1, tokens)]})
    texts = [node.target.launcher.source for node in planned(source, chosen={"warps": "specialised"}).launches()]
    first_settings = [text.partition("_KNOBS = ")[2].partition("}")[0] for text in texts if "_matmul(" in text]
    kinds = ["s" if "TEAMS" in each else "l" if '"LIBRARY": 1' in each else "a" for each in first_settings]
    assert "".join(kinds) == expected  # specialised warps, the library, or warps that are all alike


@pytest.mark.slow
@pytest.mark.parametrize(
    ("knobs", "norms"),
    [
        ({"LIBRARY": 1}, "separate"),
        ({"PERSISTENT": 1, "TMA": 0, "BLOCK_M": 16}, "folded"),
        ({"SPLIT": 2, "BLOCK_K": 32}, "folded"),
    ],
)
def test_other_settings(knobs, norms):
    graph = planned(source := transformer(**DECODER), chosen={"norms": norms}, units=3)
    error, own = errors(Draft.plain(graph, source).source(), training=False, calls=1, knobs=knobs)
    assert error <= 1.5 * own


@pytest.mark.slow
@pytest.mark.parametrize("context", [H100, {}])
def test_free_batch_and_length(context):
    parts = {"turn": "halves(x, angles)", "start": COUNTED, "shapes": [(4, 70), (2, 5), (3, 64)]}
    source = transformer(**ENCODER | parts)
    seed, applied = seed_of(source, ["layers"], training=False, **context)
    assert applied == ("layers",) and "skip_padding" in seed and "tl.cos" in seed
    assert all(isinstance(node.target, Launch) for node in overhead.device_calls(planned(source)))
    assert_agrees(seed, training=False, tolerance=3e-3)


@pytest.mark.slow
def test_a_folded_layer_norm_keeps_its_digits_far_from_zero():
    graph = assert_as_exact(transformer(start="self.words(tokens) + 40", sizes=(128, 2, 2, 32, 96)))
    assert "fused_layer_norm" not in launches(graph)[:-1]


def test_repeated_layers_share_their_kernels():
    shallow, deep = (planned(transformer(**DECODER, layers=count)) for count in (3, 6))
    assert len(launches(deep)) == 32
    assert {node.target.launcher for node in deep.launches()} == {node.target.launcher for node in shallow.launches()}


@pytest.mark.parametrize(
    "change",
    [
        {"result": "x"},
        {"result": "x.mean(1)"},
        {"result": "x[:, :2]"},
        {"result": f"{MEAN}, x.amax(1)"},
        {"attention": sdpa("None")},
        {"attention": sdpa("mask[:, None, :, None].bool()")},
        {"activation": "self.up(x).cumsum(1)"},
        {"activation": "self.up(x) + self.gate(x).flip(1)"},
    ],
)
def test_padding_that_something_reads_is_computed(change):
    assert "skip_padding" in launches(planned(transformer(**ENCODER)))
    assert "skip_padding" not in launches(planned(transformer(**ENCODER | change)))


@pytest.mark.parametrize(
    ("change", "is_moved"),
    [
        ({}, True),
        ({"activation": "math.prod(self.both(x).chunk(2, -1)) * torch.arange(x.shape[1])[:, None]"}, True),
        ({"result": "x[:, 3:9:2]", "norm": "nn.LayerNorm"}, True),
        ({"result": "x[:, -1], x"}, False),
        ({"result": "x.cumsum(1)[:, -1]"}, False),
        ({"result": "(x - x.mean(1, keepdim=True))[:, -1]"}, False),
    ],
)
def test_only_picked_tokens_pass_the_last_feed_forward_layer(change, is_moved):
    source = transformer(**DECODER | {"result": "x[:, -1]"} | change)
    seed, applied = seed_of(source, ["moved_picks"], training=False)
    assert bool(applied) == is_moved
    assert_agrees(seed, training=False, tolerance=1e-2)


def test_rows_with_no_tokens_and_bad_tokens_in_the_padding():
    source = transformer(**ENCODER)
    task = load(Draft.plain(planned(source), source).source())
    candidate, (tokens, mask) = task.ModelNew(), task.get_inputs()
    reference = task.Model()
    reference.load_state_dict(copy.deepcopy(candidate.state_dict()))
    with torch.no_grad():
        for empty in (slice(1, 2), slice(None)):
            mask[empty] = 0
            torch.testing.assert_close(
                candidate(tokens, mask), reference(tokens, mask), equal_nan=True, atol=0.02, rtol=0
            )
        tokens[2, -1] = 50
        with pytest.raises(IndexError):
            candidate(tokens, mask)


def test_an_unknown_activation_costs_only_its_own_fusion():
    graph = assert_as_exact(transformer(**ENCODER | {"activation": "self.up(x).atan()"}))
    assert len(launches(graph)) == 10 and "skip_padding" in launches(graph)


HALF = "nn.Linear(32, 32).half()"


@pytest.mark.slow
@pytest.mark.parametrize(
    "snippet",
    [
        Snippet("randn(5, 7, 32).half()", "y = self.a(x); x.mul_(2); y + self.b(x) + x", f"{HALF}; {HALF}"),
        Snippet("randn(5, 7, 32).half()", "y = self.a(x).relu() * 2; z = y + 1; y[0] = 1; y, z", HALF),
        Snippet("randn(5, 7, 64).half()", "y = self.a(x[..., 1:33].transpose(0, 1)); y.where(y > 0, y * 0.1)", HALF),
        Snippet(
            "randn(40, 32).half()", "y = self.a(x); y = y + x.sin() @ self.b.weight; y @ y.T, y", f"{HALF}; {HALF}"
        ),
        Snippet(
            "randn(3, 14, 32).half()",
            "y = self.a(x.roll((1, -3), (0, 1))).view(3, 14, 2, 16); torch.cat([x.new_zeros(0), y.transpose(1, 2)], 2)",
            HALF,
        ),
        Snippet(
            "randn(5, 7, 32).half()", "y = self.a(x); y.mean(1), y.sum(0, True), y - y.mean(1, True), y.sum(2)", HALF
        ),
        Snippet(
            "randn(2, 2, 20, 16).half(), randn(2, 2, 150, 16).half(), randn(2, 1, 20, 150).half().clamp(max=0) * 1e5",
            "F.scaled_dot_product_attention(x, y, y, z)",
        ),
    ],
)
def test_writes_views_and_given_masks(snippet):
    assert launches(assert_as_exact(snippet.source))

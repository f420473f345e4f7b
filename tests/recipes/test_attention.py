import pytest

import kopt.hw.cpu
from kopt.synth.kernels.attention import recipe as attention
from tests.recipes.snippets import H100, Snippet, assert_accurate, leftovers, rewritten, seed_for

HEADS = "randn(2, 3, 133, 21), randn(2, 3, 150, 21), randn(2, 3, 150, 19)"
SCORES = "x @ y.transpose(-2, -1)"

QUICK = {
    "causal": Snippet(
        HEADS,
        f"s = ({SCORES} / 21**0.5).masked_fill(self.a[:133] == 0, -math.inf); (s.softmax(-1) @ z).transpose(1, 2)",
        "torch.ones(150, 150).tril()",
    ),
}
THOROUGH = {
    "plain": Snippet("randn(5, 3), randn(1, 3), randn(1, 2)", "(x @ y.t()).softmax(1) @ z"),
    "padding mask with an empty row": Snippet(
        f"{HEADS}, torch.arange(150) < torch.tensor([0, 77]).view(2, 1, 1, 1)",
        f"torch.where(w, {SCORES}, -math.inf).softmax(-1) @ z",
    ),
    "capped scores and a bias": Snippet(
        f"{HEADS}, randn(3, 133, 150)",
        f"s = {SCORES} * self.a; (5 * (s / 5).tanh() + w).softmax(3) @ z",
        "nn.Parameter(rand(3, 1, 1))",
    ),
    "masks for windows": Snippet(
        "randn(6, 2, 9, 8), randn(3, 1, 9, 9)",
        "s = (x @ x.transpose(2, 3)).view(2, 3, 2, 9, 9) + y; s.view(6, 2, 9, 9).softmax(-1) @ x",
    ),
    "shared keys": Snippet("randn(2, 4, 17, 8), randn(2, 1, 33, 8), randn(33, 5)", f"({SCORES}).softmax(-1) @ z"),
    "einsum": Snippet(
        "randn(2, 17, 3, 8), randn(2, 20, 3, 8), randn(2, 20, 3, 5)",
        "p = torch.einsum('bjhd,bihd->bhij', y, x).softmax(-1); torch.einsum('bhij,bjhd->bihd', p, z)",
    ),
    "wide heads": Snippet(
        "randn(2, 130, 200), randn(2, 40, 200), randn(2, 40, 150)", f"({SCORES} / 14).softmax(-1) @ z"
    ),
    "multi-head module": Snippet(
        "randn(37, 2, 24)",
        "self.a(x, x, x, attn_mask=nn.Transformer.generate_square_subsequent_mask(37, x.device, x.dtype))[0]",
        "nn.MultiheadAttention(24, 3)",
    ),
    "far from fp16's range": Snippet(HEADS, "((x * 1e7) @ (y * 1e-8).mT).softmax(-1) @ (z * 1e9)"),
    "half precision": Snippet(
        "randn(3, 40, 16).half()",
        "(x @ x.mT / 4).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32)).type_as(x) @ x",
    ),
}
BUILT_IN = {
    "grouped and causal": Snippet(
        "randn(2, 6, 131, 20), randn(2, 2, 131, 20)",
        "F.scaled_dot_product_attention(x, y, y, is_causal=True, enable_gqa=True)",
    ),
    "boolean mask with an empty row": Snippet(
        f"{HEADS}, torch.ones(133, 150).tril(-1) > 0", "F.scaled_dot_product_attention(x, y, z, w, scale=0.3)"
    ),
}
CASES = QUICK | THOROUGH


@pytest.fixture
def always_split(monkeypatch):
    monkeypatch.setattr(attention, "_WORTH_SPLITTING", 0)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)])
def test_agrees_with_float64(name):
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(CASES[name], "attention"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "wide heads", "far from fp16's range", *BUILT_IN])
def test_halves_are_as_accurate_as_fp32(always_split, name):
    kopt.hw.cpu.activate()
    seed = seed_for((CASES | BUILT_IN)[name], "attention", **H100)
    assert "attention_split_kernel" in seed
    assert_accurate(seed, calls=1)


@pytest.mark.gpu
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", CASES | BUILT_IN)
def test_agrees_with_float64_on_a_gpu(request, name, is_split):
    if is_split:
        request.getfixturevalue("always_split")
    assert_accurate(seed_for((CASES | BUILT_IN)[name], "attention", "cuda"), "cuda")


@pytest.mark.parametrize("name", CASES)
def test_the_scores_never_reach_memory(name):
    assert not {"softmax", "matmul", "bmm", "baddbmm", "einsum"} & set(leftovers(rewritten(CASES[name], "attention")))


def test_keys_behind_a_fixed_mask_are_skipped():
    assert "ends=ends" in seed_for(QUICK["causal"], "attention")


@pytest.mark.parametrize(
    "forward",
    [
        "p = (x @ x.mT).softmax(-1); p @ x, p",
        "s = x @ x.mT; s.softmax(-1) @ x + s.sum()",
        "(x @ x.mT).softmax(-2) @ x",
        "x.mT @ (x @ x.mT).softmax(-1)",
        "(x @ x.mT).mT.softmax(-1) @ x",
    ],
)
def test_declines_what_is_not_attention_or_needs_the_scores(forward):
    assert not rewritten(Snippet("randn(2, 8, 8)", forward), "attention").launches()

"""Every kernel compiles for each GPU generation, with no GPU, and its first settings fit that generation's memory."""

from functools import cache
from pathlib import Path

import pytest

import kopt.synth.kernels
from kopt.hw.hazards import has_register_race
from kopt.records.target import target_of
from kopt.source.outline import outline
from kopt.synth.kernels.matmul import hopper_tiling
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite
from tests.recipes.cross_compile import compiled_for
from tests.recipes.decoders import decoder
from tests.recipes.layer_models import KEYS, MEAN, sdpa, transformer
from tests.recipes.mixtures import GATED, WHERE, mixture
from tests.recipes.recurrences import SCANS
from tests.recipes.snippets import H100, Snippet, Whole, context_for, rewritten
from tests.synth.helpers import graph_of

UNITS = {"sm_80": 108, "sm_89": 128, "sm_90": 132, "sm_100": 148}
SDPA = "F.scaled_dot_product_attention(x, x, x, is_causal=True)"
WRITTEN_OUT = "(x @ x.mT / 8).softmax(-1) @ x"
MANY_TOKENS = "torch.randn(999, 24).half(), torch.randn(999, 5)"
WIDE_LAYER = {
    "sizes": (1024, 4, 2, 128, 4096),
    "turned": 8,
    "turn": "halves(self.head_norm(x), angles)",
    "attention": sdpa(f"(at <= at[:, None]) & {KEYS}"),
    "activation": "F.gelu(self.gate(x)) * self.up(x).sigmoid()",
    "result": MEAN,
    "shapes": [(8, 512)],
}
LAST = {"channels_last": True}

# Sizes that get each family's largest tiles, with fields of the recipes' `Context`. No memory is allocated for inputs.
CASES = {
    "split matmul": (Snippet("randn(2048, 2048)", "self.a(x).relu()", "nn.Linear(2048, 2048)"), {}),
    "rounded matmul": (Snippet("randn(2048, 2048)", "x @ x"), {"matmul_tf32": True}),
    "deep matmul": (Snippet("randn(128, 65536)", "x @ x.T"), {}),
    "small matmul": (Snippet("randn(4, 200, 200)", "x.tanh() @ x"), {"chosen": {"small matmuls": "fused"}}),
    "split attention": (Snippet("randn(8, 8, 1024, 128)", SDPA), {}),
    "small attention": (Snippet("randn(2, 2, 200, 128)", SDPA), {}),
    "16-bit attention": (Snippet("randn(8, 8, 4096, 128).half()", WRITTEN_OUT), {}),
    "16-bit layer": (Whole(transformer(**WIDE_LAYER)), {"chosen": {"warps": "specialised"}}),
    "convolution and group norm": (
        Snippet("randn(32, 64, 64, 64)", "self.b(self.a(x))", "nn.Conv2d(64, 128, 3); nn.GroupNorm(8, 128)"),
        {"cudnn_tf32": False},
    ),
    "pooled convolution": (
        Snippet("randn(32, 8, 128, 128)", "F.max_pool2d(self.a(x).softmax(1), 2)", "nn.Conv2d(8, 64, 3)"),
        {},
    ),
    "pool before a 1x1": (
        Snippet(
            "randn(64, 64, 128, 128)", "self.b(F.avg_pool2d(self.a(x), 2))", "nn.BatchNorm2d(64); nn.Conv2d(64, 128, 1)"
        ),
        {},
    ),
    "channel mixing": (Snippet("randn(16, 256, 56, 56)", "torch.cat([self.a(x), x], 1)", "nn.Conv2d(256, 256, 1)"), {}),
    "small layers": (
        Snippet(
            "randn(16, 32, 28, 28)",
            "self.c(self.b(self.a(x)))",
            "nn.Conv2d(32, 64, 3); nn.BatchNorm2d(64); nn.Conv2d(64, 64, 3, groups=64)",
        ),
        LAST,
    ),
    "depthwise": (Snippet("randn(8, 64, 56, 56)", "self.a(x)", "nn.Conv2d(64, 64, 3, groups=64)"), {}),
    "16-bit convolutions": (
        Snippet(
            "randn(4, 320, 64, 64).half()",
            "F.max_pool2d(self.c(self.b(F.silu(self.a(x)))), 3, 2, 1)",
            "nn.GroupNorm(32, 320).half(); nn.Conv2d(320, 320, 3, padding=1).half(); nn.GroupNorm(32, 320).half()",
        ),
        LAST,
    ),
    "deep 16-bit convolution": (
        Snippet("randn(2, 1280, 8, 8).bfloat16()", "self.a(x)", "nn.Conv2d(1280, 1280, 3, 2, 1).bfloat16()"),
        LAST,
    ),
    "16-bit phases, groups and a gate": (
        Snippet(
            "randn(4, 64, 32, 32).half(), randn(4, 128, 1, 1).half()",
            "self.c(self.b(self.a(x)) * y)",
            "nn.ConvTranspose2d(64, 128, 4, 2, 1).half(); nn.Conv2d(128, 128, 3, 2, 1, groups=32).half(); "
            "nn.Conv2d(128, 40, 1).half()",
        ),
        LAST,
    ),
    "recurrent": (Snippet("randn(64, 10, 128)", "self.a(x)", "nn.LSTM(128, 256, 2)"), {}),
    "teams": (Snippet("randn(512, 400000)", "(x.softmax(1) @ x.T[:, :4] + 1).relu()"), {}),
    "two passes": (Snippet("randn(2000, 40000)", "x.var(0), x.logsumexp(0), (x + 1).cumprod(1)"), {}),
    "head": (
        Snippet(
            "randn(4096, 256).half(), randint(50001, (4096,))",
            "F.cross_entropy(self.a(x).tanh(), y)",
            "nn.Linear(256, 50001).half()",
        ),
        {"chosen": {"soft cap": "quick"}},
    ),
    "experts": (
        Whole(mixture(WHERE, f"{GATED}\nself.half()", inputs=MANY_TOKENS)),
        {},
    ),
    "scan": (Whole(SCANS["a normalised state"]), {}),
    "staged scan": (Whole(SCANS["a normaliser"]), {"chosen": {"scan": "staged"}}),
    "scan with a softmax": (Whole(SCANS["norms of the state"]), {}),
    "counted lengths": (
        Snippet(
            "randn(2, 2, 1, 16).half(), randn(2, 2, 200, 16).half(), randint(99, (1,)), randint(99, (1,))",
            "m = torch.arange(200) < z + w; z.add_(1); w.add_(1); F.scaled_dot_product_attention(x, y, y, m[None])",
        ),
        {},
    ),
    "decoding": (Whole(decoder(width=512, inner=2048, head=128, context=1024)), {}),
    "decoding a batch": (Whole(decoder(width=512, inner=2048, batch=8, attention="capped", cache="cat")), {}),
}
ONLY_ON_A_CPU = ("recurrent_on_cpu", "stream_vectors", "sum_columns", "sum_products")
# These differ from one that has a case in a line of arithmetic.
WITHOUT_A_CASE = ("gru_step", "rnn_tanh_step", "rnn_relu_step", "plus")
WITHOUT_KERNELS = ("counters",)


@cache
def planned(name, arch):
    snippet, fields = CASES[name]
    graph = graph_of(snippet.source, training=snippet.training)
    done = rewrite(graph, RECIPES, context_for(arch, UNITS[arch], **fields))
    for _, error in done.faults:
        raise error
    return done


@pytest.mark.slow
@pytest.mark.parametrize("arch", UNITS)
@pytest.mark.parametrize("name", CASES)
def test_the_first_settings_fit(name, arch):
    target, kernels = target_of(arch), compiled_for(arch, planned(name, arch).graph, UNITS[arch])
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= target.shared_bytes, kernel.name
        assert kernel.tensor_memory_columns <= target.tensor_memory_columns, kernel.name
        assert not has_register_race(kernel.kernel), kernel.name


@pytest.mark.slow
def test_the_machine_code_of_a_pipelined_dot_from_registers_is_searched_for_races(monkeypatch):
    monkeypatch.setattr("kopt.hw.hazards._has_race", lambda cubin: True)
    assert any(
        has_register_race(each.kernel) for each in compiled_for("sm_90", planned("channel mixing", "sm_90").graph)
    )


@pytest.mark.slow
def test_specialised_warps_take_a_norm_of_one_row(monkeypatch):
    monkeypatch.setattr(hopper_tiling, "suits", lambda *_: True)
    layer = "nn.Linear(256, 256).half()"
    snippet = Snippet("randn(1, 256).half()", "self.b(F.rms_norm(self.a(x), [256]))", f"{layer}; {layer}")
    graph = rewritten(snippet, "layers", **H100, chosen={"warps": "specialised"})
    assert [each.name for each in compiled_for("sm_90", graph)] == [
        "fused_linear_kernel",
        "fused_linear_rms_norm_kernel",
    ]


def test_every_recipe_that_adds_kernels_has_a_case():
    applied = {recipe for name in CASES for recipe in planned(name, "sm_90").applied}
    assert {each.name for each in RECIPES if not (each.before_layout or each.built_in)} - applied == set(
        WITHOUT_KERNELS
    )


def test_every_kernel_of_every_family_has_a_case():
    files = Path(kopt.synth.kernels.__file__).parent.rglob("*.py")
    written = {each.name for file in files for each in outline(file.read_text()) if each.is_kernel}
    launchers = (node.target.launcher for name in CASES for node in planned(name, "sm_90").graph.launches())
    copied = {each.name for text in {text for each in launchers for text in each.shared} for each in outline(text)}
    assert written - copied == {*ONLY_ON_A_CPU, *WITHOUT_A_CASE}

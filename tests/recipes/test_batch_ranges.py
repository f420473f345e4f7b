"""One kernel serves every batch size in a range."""

import pytest

import kopt.hw.cpu
from kopt.synth.kernels.conv import recipe as packed
from tests.recipes.cross_compile import compiled_for
from tests.recipes.snippets import H100, Snippet, rewritten
from tests.synth.helpers import assert_agrees, seed_of

pytestmark = pytest.mark.slow


class Ranged(Snippet):
    """Its inputs name the batch size `n`."""

    @property
    def source(self):
        sets = f"def get_input_sets():\n    return [[{self.inputs}] for n in (7, 1, 2)]\n"
        return f"n = 7\n{super().source}\n\n{sets}"


# For each, the recipes, the fields of their `Context`, and the module.
CASES = {
    "packed": (
        "convolutions",
        H100,
        Ranged(
            "randn(n, 5, 9, 8)",
            "F.max_pool2d(self.c(self.b(self.a(x)).relu()), 2)",
            "nn.Conv2d(5, 12, 3); nn.GroupNorm(3, 12); nn.ConvTranspose2d(12, 4, 3, 2)",
        ),
    ),
    "channel mixing": (
        "channel_mixing concatenation",
        H100,
        Ranged(
            "randn(n, 9, 5, 4)", "torch.cat([self.a(F.max_pool2d(x, 3, 1, 1)), self.a(x)], 1)", "nn.Conv2d(9, 7, 1)"
        ),
    ),
    "direct": (
        "direct_convolutions pools",
        {**H100, "channels_last": True},
        Ranged(
            "randn(n, 4, 9, 8)",
            "F.max_pool2d(self.c(self.b(self.a(x)).relu()), 3, 2, 1)",
            "nn.Conv2d(4, 8, 3); nn.BatchNorm2d(8); nn.Conv2d(8, 8, 3, padding=1, groups=8)",
        ),
    ),
    "patches": ("patches", {}, Ranged("randn(n, 3, 8, 8)", "self.a(x).flatten(2).mT", "nn.Conv2d(3, 5, 4, 4)")),
    "recurrent": ("recurrent", {}, Ranged("randn(6, n, 5)", "self.a(x)", "nn.LSTM(5, 9, 2)")),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_at_each_size(name, monkeypatch):
    monkeypatch.setattr(packed, "_LEAST_ELEMENTS", 0)
    kopt.hw.cpu.activate()
    recipes, context, snippet = CASES[name]
    seed, applied = seed_of(snippet.source, recipes.split(), **context)
    assert applied == tuple(recipes.split())
    assert_agrees(seed)


@pytest.mark.parametrize(
    ("recipe", "snippet"),
    [
        ("recurrent", CASES["recurrent"][2]),
        ("half_convolutions", Ranged("randn(n, 64, 16, 16).half()", "self.a(x)", "nn.Conv2d(64, 64, 3, 1, 1).half()")),
    ],
)
def test_kernels_that_only_a_gpu_runs_compile_with_the_size_as_an_argument(recipe, snippet):
    kernels = compiled_for("sm_90", rewritten(snippet, recipe, **H100, channels_last=True))
    assert kernels and all(each.kernel.src.signature["size_n0"] == "i32" for each in kernels)

"""Depthwise and 1x1 convolutions, and the concatenations and counters around them."""

import pytest

import kopt.hw.cpu
from tests.recipes.snippets import Snippet, assert_accurate, errors, leftovers, rewritten, seed_for

RECIPES = "depthwise channel_mixing reductions concatenation counters"
OWN = {"chosen": {"depthwise": "own", "convolutions": "fp32"}}

QUICK = {
    "depthwise": Snippet("randn(2, 5, 27, 19)", "F.relu6(self.a(x)) + x", "nn.Conv2d(5, 5, 3, padding=1, groups=5)"),
    "branches": Snippet(
        "randn(2, 19, 9, 11)",
        "torch.cat([self.a(x).relu(), x, self.b(F.max_pool2d(x, 3, 1, 1))], 1)",
        "nn.Conv2d(19, 21, 1); nn.Conv2d(19, 17, 1, bias=False)",
    ),
}
THOROUGH = {
    "strided, dilated, multiplied": Snippet(
        "randn(2, 3, 41, 23)", "self.a(x)", "nn.Conv2d(3, 6, (3, 2), (2, 3), (2, 0), (2, 1), groups=3, bias=False)"
    ),
    "depthwise, channels last": Snippet(
        "randn(2, 13, 14, 37).movedim(3, 1)",
        "F.silu(self.a(x))",
        "nn.Conv2d(37, 37, (4, 3), padding='same', groups=37)",
    ),
    "causal 1-D": Snippet(
        "randn(3, 50, 7).mT", "self.a(x) * self.b", "nn.Conv1d(7, 7, 4, padding=3, groups=7); nn.Parameter(randn(53))"
    ),
    "1-D, between a gate and a norm": Snippet(
        "randn(3, 7, 300), randn(3, 7, 1)",
        "self.b(self.a((x * y).relu()))",
        "nn.Conv1d(7, 14, 5, 2, 2, groups=7); nn.BatchNorm1d(14)",
    ),
    "strided 1x1 in 3-D": Snippet(
        "randn(2, 70, 3, 7, 5), randn(70, 1, 1, 1)", "self.a((x + y).exp())", "nn.Conv3d(70, 9, 1, 2)"
    ),
    "the bias again, along the width": Snippet("randn(2, 3, 5)", "self.a(x) + self.a.bias", "nn.Conv1d(3, 5, 1)"),
    "one place": Snippet("randn(1, 6, 1, 1)", "self.a(x).sigmoid()", "nn.Conv2d(6, 3, 1)"),
    "one channel": Snippet("randn(2, 1, 9)", "self.b(self.a(x))", "nn.Conv1d(1, 4, 1); nn.Conv1d(4, 1, 1)"),
    "strided pool": Snippet(
        "randn(2, 5, 12, 9)", "self.a(F.max_pool2d(x, 3, 2, ceil_mode=True))", "nn.Conv2d(5, 4, 1)"
    ),
    "side by side": Snippet(
        "randn(2, 5, 7)", "torch.cat([self.a(x), self.a(-x), x.softmax(1)], -1) * 2", "nn.Conv1d(5, 5, 1)"
    ),
    "inverted bottleneck": Snippet(
        "randn(3, 4, 9, 9)",
        "x + self.f(self.e(self.d(self.c(self.b(self.a(x)).relu())).relu()))",
        "nn.Conv2d(4, 12, 1); nn.BatchNorm2d(12); nn.Conv2d(12, 12, 5, padding=2, groups=12); nn.BatchNorm2d(12); "
        "nn.Conv2d(12, 4, 1); nn.BatchNorm2d(4)",
    ),
}
CASES = QUICK | THOROUGH


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)])
def test_agrees_with_float64(name):
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(CASES[name], RECIPES, **OWN))


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "limit"), [("rounded", 2e-3), ("split", 3e-6)])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64_on_a_gpu(name, method, limit):
    error, _ = errors(seed_for(CASES[name], RECIPES, "cuda", chosen={"convolutions": method}), "cuda")
    assert error <= limit


@pytest.mark.parametrize("name", CASES)
def test_no_convolution_concatenation_or_counter_is_left(name):
    assert not {"conv1d", "conv2d", "conv3d", "cat", "add_"} & set(leftovers(rewritten(CASES[name], RECIPES, **OWN)))


def test_only_the_part_that_no_kernel_computes_is_copied():
    launches = rewritten(QUICK["branches"], RECIPES, **OWN).launches()
    assert [each.target.launcher.name for each in launches] == [
        "fused_conv2d_relu",
        "fused_conv2d_max_pool2d",
        "copy_part",
    ]


def test_a_part_that_is_read_elsewhere_keeps_its_own_memory():
    snippet = Snippet("randn(2, 5, 7)", "y = self.a(x); torch.cat([y, x], 1), y", "nn.Conv1d(5, 5, 1)")
    assert "cat" in leftovers(rewritten(snippet, RECIPES, **OWN))

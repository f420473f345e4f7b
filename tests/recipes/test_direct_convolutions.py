"""Channels-last networks of small layers, whose kernels take in the norms and activations between them."""

import random
from collections import Counter

import pytest
import torch

import kopt.hw.cpu
from kopt.synth import overhead
from tests.recipes.snippets import H100, Snippet, assert_accurate, errors, rewritten, seed_for

RECIPES = "folded_norms direct_convolutions reductions pointwise_runs concatenation"
OWN = {"channels_last": True, "chosen": {"depthwise": "own", "convolutions": "fp32"}}

BOTTLENECK = (
    "nn.Conv2d(8, 20, 1, bias=False); nn.BatchNorm2d(20); nn.Conv2d(20, 20, 5, padding=2, groups=20); "
    "nn.BatchNorm2d(20); nn.Conv2d(20, 8, 1); nn.BatchNorm2d(8)"
)
INVERTED = "x + self.f(self.e(F.relu6(self.d(self.c(F.relu6(self.b(self.a(x))))))))"
QUICK = {
    "inverted bottleneck": Snippet("randn(3, 8, 13, 9)", INVERTED, BOTTLENECK),
    "stem and residual": Snippet(
        "rand(2, 3, 19, 14)",
        "y = self.b(self.a(x)).relu(); (self.f(self.e(self.d(self.c(y)).relu())) + y).relu().mean((2, 3))",
        "nn.Conv2d(3, 12, 3, 2, 1); nn.BatchNorm2d(12, momentum=0.3); nn.Conv2d(12, 7, 3, padding=1); "
        "nn.BatchNorm2d(7, affine=False); nn.Conv2d(7, 12, 3, padding=1); "
        "nn.BatchNorm2d(12, eps=0.01, track_running_stats=False)",
    ),
}
THOROUGH = {
    "folded norms": Snippet("randn(3, 8, 13, 9)", INVERTED, BOTTLENECK, training=False),
    "groups, dilation and uneven padding": Snippet(
        "randn(2, 12, 11, 17)",
        "self.d(self.c(F.leaky_relu(self.b(self.a(x)))))",
        "nn.Conv2d(12, 18, (2, 3), (1, 2), (0, 3), (3, 2), groups=3); nn.BatchNorm2d(18); "
        "nn.Conv2d(18, 70, (4, 2), padding='same', groups=2); nn.BatchNorm2d(70)",
    ),
    "3-D": Snippet(
        "randn(2, 5, 4, 7, 6)",
        "self.d(self.c(self.b(self.a(x)).relu()))",
        "nn.Conv3d(5, 8, 3, padding=1); nn.BatchNorm3d(8); nn.Conv3d(8, 4, (1, 3, 2), 2); nn.BatchNorm3d(4)",
    ),
    "squeeze and excite": Snippet(
        "randn(1, 12, 6, 5)",
        "y = F.silu(self.b(self.a(x))); self.e(y * self.d(self.c(y.mean((2, 3), True)).relu()).sigmoid())",
        "nn.Conv2d(12, 12, 3, groups=12); nn.BatchNorm2d(12); nn.Conv2d(12, 1, 1); nn.Conv2d(1, 12, 1); "
        "nn.Conv2d(12, 6, 1)",
    ),
    "a padded 1x1 after a sum": Snippet(
        "randn(2, 4, 5, 6), randn(5, 6)",
        "self.c((self.b(self.a(x)) + y).sigmoid())",
        "nn.Conv2d(4, 8, 1); nn.BatchNorm2d(8); nn.Conv2d(8, 4, 1, 2, 1)",
    ),
    "activation before the norm, twice": Snippet(
        "randn(2, 4, 9, 9)",
        "self.b(self.c(self.b(self.a(x).relu())).tanh())",
        "nn.Conv2d(4, 6, 2); nn.BatchNorm2d(6); nn.Conv2d(6, 6, 3, 2, 1)",
    ),
    "multiplied depthwise": Snippet(
        "randn(5, 4, 14, 3)",
        "self.d(self.c(self.b(self.a(x)).relu()))",
        "nn.Conv2d(4, 6, 1); nn.BatchNorm2d(6); nn.Conv2d(6, 12, 3, (2, 1), 2, groups=6); nn.BatchNorm2d(12)",
    ),
    "branches": Snippet(
        "randn(2, 8, 7, 7)",
        "y = self.a(x).relu(); torch.cat([self.b(y).relu(), self.c(y).relu()], 1)",
        "nn.Conv2d(8, 4, 1); nn.Conv2d(4, 9, 1); nn.Conv2d(4, 11, 3, padding=1)",
    ),
}
CASES = QUICK | THOROUGH


def calls(snippet):
    graph = rewritten(snippet, RECIPES, **OWN)
    names = (node.target.__name__.partition(".")[0] for node in overhead.device_calls(graph))
    return Counter("_".join(name.split("_")[:2]) for name in names)


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)])
def test_agrees_with_float64(name):
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(CASES[name], RECIPES, **OWN), training=CASES[name].training)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inverted bottleneck", "multiplied depthwise", "groups, dilation and uneven padding"])
def test_the_tiles_of_a_gpu_agree_too(name):
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(CASES[name], "direct_convolutions", **H100, **OWN))


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "limit"), [("rounded", 5e-3), ("split", 1e-5)])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_float64_on_a_gpu(name, method, limit):
    seed = seed_for(CASES[name], RECIPES, "cuda", channels_last=True, chosen={"convolutions": method})
    assert errors(seed, "cuda", CASES[name].training)[0] <= limit


@pytest.mark.parametrize("name", CASES)
def test_no_convolution_or_norm_is_left(name):
    assert not {"conv2d", "conv3d", "batch_norm", "fused_batch", "mul", "cat"} & set(calls(CASES[name]))


def test_a_layer_is_one_launch_with_its_norm_and_activation():
    layers = {"fused_conv2d": 3}
    # The copy is the input's, into channels-last. The last norm's scale and shift go with the residual sum.
    assert calls(QUICK["inverted bottleneck"]) == {"contiguous": 1, **layers, "fused_mul": 1}
    assert calls(THOROUGH["folded norms"]) == {"contiguous": 1, **layers}


def test_an_image_is_read_in_its_own_layout():
    assert "contiguous" not in calls(QUICK["stem and residual"])


def test_a_costly_activation_is_not_repeated_for_every_tap():
    layers = "nn.Conv2d(3, 4, 1); nn.BatchNorm2d(4); nn.Conv2d(4, 4, {})"
    forward = "self.c(F.gelu(self.b(self.a(x))))"
    assert "fused_mul" in calls(Snippet("randn(2, 3, 9, 9)", forward, layers.format(3)))
    assert "fused_mul" not in calls(Snippet("randn(2, 3, 9, 9)", forward, layers.format(1)))


def test_statistics_survive_a_mean_far_from_zero():
    kopt.hw.cpu.activate()
    snippet = Snippet(
        "randn(3, 4, 17, 11)",
        "self.c(self.b(self.a(x) + 3000))",
        "nn.Conv2d(4, 4, 1); nn.BatchNorm2d(4); nn.Conv2d(4, 4, 1)",
    )
    # Squares summed in fp32 would lose the whole variance.
    assert errors(seed_for(snippet, RECIPES, **OWN))[0] < 2e-3


def random_network(draw):
    rank, channels = draw.choice([2, 2, 3]), draw.choice([1, 3, 4, 6, 18])
    shape = [draw.randint(1, 3), channels, *(draw.randint(9, 15) for _ in range(rank))]
    layers, forward = [], "x"
    for convolution, norm in ("ab", "cd"):
        groups = draw.choice([each for each in (1, 1, 2, 3, channels) if channels % each == 0])
        groups = 1 if rank == 3 and groups == channels else groups
        outputs = groups * draw.choice([1, 2, 5, 17])
        kernel, stride, padding = ([draw.randint(*ends) for _ in range(rank)] for ends in ((1, 3), (1, 2), (0, 2)))
        options = f"{kernel}, {stride}, {padding}, groups={groups}, bias={draw.random() < 0.5}"
        layers += [f"nn.Conv{rank}d({channels}, {outputs}, {options})", f"nn.BatchNorm{rank}d({outputs})"]
        activation = draw.choice(["F.relu", "F.hardtanh", "F.silu", ""])
        forward, channels = f"{activation}(self.{norm}(self.{convolution}({forward})))", outputs
    return Snippet(f"randn({shape}) + 1", forward, "; ".join(layers), training=draw.random() < 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(12))
def test_random_networks_agree_with_float64(seed, device):
    if device == "cpu":
        kopt.hw.cpu.activate()
    draw = random.Random(seed)
    snippet = random_network(draw)
    knobs = {"BLOCK_P": draw.choice([16, 32, 64]), "BLOCK_C": draw.choice([16, 32])}
    chosen = {"depthwise": "own", "convolutions": "fp32" if device == "cpu" else "split"}
    source = seed_for(snippet, RECIPES, device, channels_last=True, chosen=chosen)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_accurate(source, device, snippet.training, floor=1e-5, knobs=knobs)

"""Convolutional networks and diffusion blocks in 16 bits, planned for a GPU and run on the CPU backend."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

import kopt.hw.cpu
from kopt.engine.search.knobs import space_of
from kopt.synth import overhead
from kopt.synth.kernels.conv import recipe as packed
from tests.recipes.snippets import H100, Snippet, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import assert_agrees, load, seed_of

RECIPES = "folded_norms half_convolutions direct_convolutions depthwise reductions pools pointwise_runs concatenation"
PLAN = {**H100, "channels_last": True}
LAST = ".contiguous(memory_format=torch.channels_last)"
slow = pytest.mark.slow


def narrowed(snippet, dtype="half"):
    """Its inputs and layers in 16 bits."""
    layers = "; ".join(f"{each}.{dtype}()" for each in snippet.layers.split("; "))
    return replace(snippet, inputs=f"each.{dtype}() for each in [{snippet.inputs}]", layers=layers)


DIFFUSION = Snippet(
    "randn(2, 96, 8, 16) + 1, randn(2, 24)",
    "h = self.b(F.silu(self.a(x))) + self.c(F.silu(y))[:, :, None, None]; x + self.e(F.silu(self.d(h)))",
    "nn.GroupNorm(8, 96); nn.Conv2d(96, 96, 3, padding=1); nn.Linear(24, 96); nn.GroupNorm(8, 96); "
    "nn.Conv2d(96, 96, 3, padding=1)",
)
RESIDUAL = Snippet(
    f"randn(3, 3, 29, 35){LAST}",
    "y = F.max_pool2d(self.b(self.a(x)).relu(), 3, 2, 1); (self.d(self.c(y)) + self.e(y)).relu()",
    "nn.Conv2d(3, 24, 7, 2, 3, bias=False); nn.BatchNorm2d(24); nn.Conv2d(24, 40, 3, 2, 1); nn.BatchNorm2d(40); "
    "nn.Conv2d(24, 40, 1, 2)",
    training=False,
)
CASES = {
    "diffusion block": DIFFUSION,
    "stem and residual block": RESIDUAL,
    "scale and shift from the time": Snippet(
        f"randn(3, 16, 9, 7){LAST}, randn(3, 32, 1, 1)",
        "g, s = y.chunk(2, 1); self.c(F.mish(self.b(self.a(x)) * (1 + g) + s))",
        "nn.Conv2d(16, 16, 1); nn.GroupNorm(4, 16, affine=False); nn.Conv2d(16, 5, (2, 3), padding='same')",
    ),
    "skip connection, read before its norm": Snippet(
        "randn(2, 8, 6, 5)",
        "h = self.a(x); s = self.b(h); torch.cat([self.d(self.c(h).relu()), s], 1).tanh()",
        "nn.Conv2d(8, 16, 3, padding=1); nn.Conv2d(16, 8, 1); nn.InstanceNorm2d(16, affine=True); "
        "nn.Conv2d(16, 24, 3, padding=2, dilation=2)",
    ),
    "inverted bottleneck in training": Snippet(
        "randn(3, 12, 9, 9)",
        "x + self.f(self.e(F.relu6(self.d(self.c(F.relu6(self.b(self.a(x))))))))",
        "nn.Conv2d(12, 32, 1); nn.BatchNorm2d(32); nn.Conv2d(32, 32, 3, padding=1, groups=32); nn.BatchNorm2d(32); "
        "nn.Conv2d(32, 12, 1); nn.BatchNorm2d(12)",
    ),
    "padded on one side, and gated": Snippet(
        f"randn(2, 16, 8, 9){LAST}",
        "h = self.a(F.pad(x, (0, 1, 2, 1))); self.d(F.pad(h * self.c(self.b(h.mean((2, 3), True))).sigmoid(), (0, 2)))",
        "nn.Conv2d(16, 32, 3, 2); nn.Conv2d(32, 6, 1); nn.Conv2d(6, 32, 1); nn.Conv2d(32, 8, 1)",
    ),
    "squeezed over many places": Snippet(
        f"randn(2, 24, 70, 66){LAST} + 1",
        "self.b(x * self.a(x.mean((2, 3), True)).sigmoid()).amax((2, 3))",
        "nn.Conv2d(24, 24, 1); nn.Conv2d(24, 8, 1)",
    ),
    "split, padded by a call, and pooled to the edge": Snippet(
        "randn(2, 3, 17, 18)",
        "u, v = self.a(F.pad(x, (0, 1, 0, 1))).split([8, 32], 1); h = self.c(F.pad(self.b(v), (1, 2, 0, 1))); "
        "F.avg_pool2d(h, 3, 2, 1, True, False) + F.avg_pool2d(h * u, 3, 2, 1, True)",
        "nn.Conv2d(3, 40, 3, 2); nn.Conv2d(32, 8, 3, padding=1); nn.Conv2d(8, 8, (2, 4), groups=8)",
    ),
    "upsampled": Snippet(
        "randn(2, 32, 3, 5)",
        "self.c(F.interpolate(self.b(self.a(F.interpolate(x, scale_factor=2.0))), (18, 20), mode='nearest-exact'))",
        "nn.Conv2d(32, 16, 3, padding=1); nn.GroupNorm(2, 16); nn.Conv2d(16, 5, (5, 3), padding=(2, 0))",
    ),
    "skip connections from other sizes": Snippet(
        f"randn(2, 8, 6, 10){LAST}, randn(2, 16, 3, 4){LAST}",
        "h = self.a(x); z = F.interpolate(y, (6, 10), mode='bilinear'); "
        "s = torch.cat([h, z, F.interpolate(y, (6, 10))], 1); "
        "g = torch.cat([self.b(s) + s, h], 1).relu(); self.c(F.interpolate(g, None, 2, 'bilinear', True))",
        "nn.Conv2d(8, 24, 1); nn.GroupNorm(4, 56); nn.Conv2d(80, 8, 1)",
    ),
    "a norm of flattened places, and one before a projection": Snippet(
        "randn(3, 8, 5, 6)",
        "h = self.a(x); t = self.b(h.flatten(2).transpose(1, 2).transpose(1, 2)).transpose(1, 2); "
        "self.e(self.d(self.c(t).transpose(1, 2).reshape(h.shape) + h).sigmoid())",
        "nn.Conv2d(8, 40, 1); nn.GroupNorm(4, 40); nn.Linear(40, 40); nn.GroupNorm(2, 40); nn.Conv2d(40, 24, 1)",
    ),
    "transposed": Snippet(
        "randn(3, 32, 3, 5)",
        "self.c(self.b(self.a(x).relu()))",
        "nn.ConvTranspose2d(32, 8, (4, 3), 2, 1, (0, 1)); nn.ConvTranspose2d(8, 8, (1, 3), (3, 1), (0, 3), (2, 0)); "
        "nn.ConvTranspose2d(8, 3, 3, 2)",
    ),
    "grouped": Snippet(
        f"randn(2, 128, 6, 4){LAST}",
        "self.d(self.c(self.b(self.a(x).relu())))",
        "nn.Conv2d(128, 128, 3, 2, 1, groups=32); nn.Conv2d(128, 80, 1, groups=2); nn.GroupNorm(4, 80); "
        "nn.Conv2d(80, 12, 3, padding=1, groups=2)",
    ),
    "dense block": Snippet(
        f"randn(2, 32, 6, 8){LAST}",
        "a = self.a(x).relu(); first = torch.cat([x, a], 1); b = self.c(self.b(first).relu()); "
        "second = torch.cat([x, a, b], 1); last = torch.cat([second, self.d(second)], 1); "
        "self.f(self.e(last).chunk(2, 1)[1]) + first.mean()",
        "nn.Conv2d(32, 16, 3, padding=1); nn.BatchNorm2d(48); nn.Conv2d(48, 24, 1); nn.Conv2d(72, 8, 3, padding=1); "
        "nn.Conv2d(80, 64, 1); nn.Conv2d(32, 8, 3, 2)",
        training=False,
    ),
    "1-D": Snippet(
        "randn(2, 20, 70)",
        "h = self.a(x); self.e(self.d(h + self.c(F.silu(self.b(h)))).relu())",
        "nn.Conv1d(20, 32, 7, 2, 3); nn.GroupNorm(4, 32); nn.Conv1d(32, 32, 3, padding=2, dilation=2); "
        "nn.ConvTranspose1d(32, 64, 4, 2, 1); nn.Conv1d(64, 3, 2, 2)",
    ),
    "norms in fp32, and padding with copies": Snippet(
        "randn(2, 16, 6, 7)",
        "h = self.a(F.silu(F.group_norm(x.float(), 4)).to(x.dtype)); "
        "self.c(F.pad(self.b(F.instance_norm(h.float()).type_as(h).relu()), (2, 0, 1, 3), 'circular'))",
        "nn.Conv2d(16, 16, 3, padding=(1, 2), padding_mode='reflect'); "
        "nn.Conv2d(16, 8, 3, padding=1, padding_mode='replicate'); nn.Conv2d(8, 8, 2)",
    ),
    "3-D": Snippet(
        "randn(1, 4, 5, 6, 9)",
        "self.c(F.gelu(self.b(self.a(x))))",
        "nn.Conv3d(4, 16, 3, (1, 1, 2), 1); nn.GroupNorm(2, 16); nn.Conv3d(16, 8, (3, 1, 2), padding=(1, 0, 0))",
    ),
    "transposed, grouped and pooled": Snippet(
        "randn(2, 8, 5, 6)",
        "F.avg_pool2d(self.c(self.b(self.a(x)).relu()), 3, 1, 1) * 2",
        "nn.ConvTranspose2d(8, 16, 2, 2); nn.GroupNorm(4, 16); nn.Conv2d(16, 16, 3, groups=2)",
    ),
}
QUICK = ("diffusion block", "stem and residual block")


def calls(snippet, **context):
    graph = rewritten(narrowed(snippet), RECIPES, **PLAN, **context)
    return Counter(node.target.__name__.partition(".")[0] for node in overhead.device_calls(graph))


@pytest.fixture(autouse=True)
def backend():
    kopt.hw.cpu.activate()


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in CASES])
def test_is_as_accurate_as_the_module(name):
    assert_accurate(seed_for(narrowed(CASES[name]), RECIPES, **PLAN), training=CASES[name].training, calls=1)


@slow
@pytest.mark.parametrize("name", ["diffusion block", "transposed, grouped and pooled"])
def test_so_are_the_other_methods_in_bfloat16(name):
    chosen = {"16-bit convolutions": "library"} if name in QUICK else {"grouped convolutions": "own"}
    assert_accurate(seed_for(narrowed(CASES[name], "bfloat16"), RECIPES, **PLAN, chosen=chosen), calls=1)


SETTINGS = {
    "the library's sums": {"LIBRARY": 1},
    "split, in boxes": {"SPLIT": 3, "TMA": 2, "BLOCK_M": 64, "BLOCK_N": 64, "EXTRA_N": 16},
    "turned, and stored in boxes": {"SPLIT": 1, "TMA": 2, "TMA_OUT": 1, "TURNED": 1, "BLOCK_N": 64, "EXTRA_N": 64},
    "no copy engine": {
        "SPLIT": 1,
        "TURNED": 1,
        "TMA": 0,
        "PDL": 0,
        "BLOCK_M": 256,
        "BLOCK_N": 64,
        "EXTRA_N": 32,
        "BLOCK_K": 64,
    },
}
ODD = Snippet(
    f"randn(3, 96, 7, 13){LAST}",
    "self.c(self.b(self.a(x)).relu()).relu()",
    "nn.Conv2d(96, 96, 3, padding=(2, 1), dilation=(2, 1)); nn.GroupNorm(3, 96); nn.Conv2d(96, 91, (3, 2))",
)


@slow
@pytest.mark.parametrize("name", SETTINGS)
def test_every_way_to_load_and_to_sum_agrees(name):
    assert_accurate(seed_for(narrowed(ODD), RECIPES, **PLAN), calls=1, knobs=SETTINGS[name])


def random_layer(draw):
    inputs, outputs = draw.choice([1, 3, 4, 13, 24, 32, 64]), draw.choice([4, 20, 64, 72])
    kernel, stride, padding, gap = ([draw.randint(*ends) for _ in "hw"] for ends in ((1, 3), (1, 2), (0, 2), (1, 2)))
    stride = draw.choice([1, stride])
    shape = [draw.randint(1, 5), inputs, draw.randint(5, 17), draw.randint(5, 17)]
    layers = f"nn.Conv2d({inputs}, {outputs}, {kernel}, {stride}, {padding}, {gap}); nn.GroupNorm(2, {outputs})"
    forward = draw.choice(["self.a(x).relu()", "self.b(self.a(x.tanh()))"])
    return narrowed(
        Snippet(f"randn({shape}){draw.choice(['', LAST])}", forward, layers), draw.choice(["half", "bfloat16"])
    )


@slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("number", range(8))
def test_random_layers_agree_at_any_settings_that_they_offer(number, on):
    draw = random.Random(number)
    seed = seed_for(random_layer(draw), RECIPES, on, **(PLAN if on == "cpu" else {"channels_last": True}))
    [choices] = (each for name, each in vars(load(seed)).items() if name.endswith("_CHOICES") and "TMA" in each)
    knobs = {
        name: draw.choice(choices[name])
        for name in ("BLOCK_M", "SPLIT", "TURNED", "TMA", "TMA_OUT", "EXTRA_N", "LIBRARY")
    } | {"num_stages": 2}
    assert_accurate(seed, on, calls=1, knobs=knobs)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "method"), [*product(CASES, ["own"]), *product(QUICK, ["cudnn"])])
def test_is_as_accurate_as_the_module_on_a_gpu(name, method):
    seed = seed_for(narrowed(CASES[name]), RECIPES, "cuda", channels_last=True, chosen={"16-bit convolutions": method})
    assert_accurate(seed, "cuda", CASES[name].training)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_every_way_to_load_and_to_sum_agrees_on_a_gpu(name):
    seed = seed_for(narrowed(ODD), RECIPES, "cuda", channels_last=True)
    assert_accurate(seed, "cuda", knobs=SETTINGS[name] | {"num_stages": 2})


def test_a_diffusion_block_makes_one_pass_for_each_norm():
    assert calls(DIFFUSION) == {
        "fused_group_norm_statistics": 1,  # of the input, which this also turns channels-last
        "fused_mul_add_silu": 2,
        "fused_conv2d_add_group_norm": 1,
        "fused_conv2d_add": 1,  # in the layout of the reference's result
        "silu": 1,
        "linear": 1,
    }


def test_a_residual_network_is_one_launch_a_layer():
    layers = {"fused_conv2d_relu": 1, "fused_conv2d_add_relu": 1, "fused_conv2d": 1}
    assert calls(RESIDUAL) == {"packed_image": 1, "fused_max_pool2d": 1, **layers}
    in_cudnn = calls(RESIDUAL, chosen={"16-bit convolutions": "cudnn"})
    assert (in_cudnn["fused_conv2d_relu"], in_cudnn["cudnn_conv2d_add_relu"]) == (1, 1)


def test_padding_and_a_gate_need_no_pass_of_their_own():
    assert not {"pad", "packed_image", "conv2d"} & set(calls(CASES["padded on one side, and gated"]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("upsampled", {"fused_conv2d_group_norm": 1, "fused_mul_add": 1, "fused_conv2d": 1, "contiguous": 1}),
        ("grouped", {"fused_conv2d_relu": 1, "fused_conv2d_group_norm": 1, "fused_mul_add": 1, "fused_conv2d": 1}),
    ],
)
def test_groups_and_upsampling_leave_nothing_to_the_library(name, expected):
    assert calls(CASES[name]) == expected


def test_skip_connections_are_gathered_in_the_pass_that_reads_them():
    made = calls(CASES["skip connections from other sizes"])
    assert {"fused_group_norm_cat_statistics", "fused_cat_relu", "fused_upsample_bilinear2d"} <= set(made)
    assert all(name.startswith("fused") for name in made)


@pytest.mark.parametrize("name", ["1-D", "norms in fp32, and padding with copies"])
def test_other_spellings_are_fused_too(name):
    assert not {"conv1d", "conv_transpose1d", "pad", "to", "contiguous"} & set(calls(CASES[name]))


def test_a_slice_and_a_padding_are_not_copied():
    snippet = narrowed(CASES["split, padded by a call, and pooled to the edge"])
    graph = rewritten(snippet, "half_convolutions depthwise pools", **PLAN)
    left = [node.target.__name__ for node in overhead.device_calls(graph) if node not in graph.launches()]
    assert left == ["mul.Tensor", "contiguous.default"]  # the latter gives the result its layout


@slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_running_statistics_are_written_after_the_guard_has_checked(on):
    plan = PLAN if on == "cpu" else {"channels_last": True}
    seed = seed_for(narrowed(CASES["inverted bottleneck in training"]), f"{RECIPES} counters", on, **plan)
    early, _, late = seed.partition("def compute(")[2].partition("store_statistics(")
    assert "fused" in early and late and "= fused" not in late
    assert on == "cpu" or early.split()[-1] == "before_writing()"
    assert_accurate(seed, on)


def test_a_dense_block_grows_one_tensor():
    made = calls(CASES["dense block"])
    assert (made["empty_strided"], made["copy_part"]) == (1, 1)  # of the input
    assert not [name for name in made if "cat" in name]


def test_a_view_that_another_recipe_adds_leaves_the_layout_free():
    layers = "nn.Conv2d(8, 64, 3); nn.Linear(256, 64); nn.Linear(256, 64)"
    forward = "self.a(x) * self.b(y)[..., None, None] + self.c(y)[..., None, None]"
    snippet = narrowed(Snippet(f"randn(2, 8, 6, 6){LAST}, randn(2, 256)", forward, layers))
    graph = rewritten(snippet, "decoding half_convolutions", **PLAN)
    assert "conv2d" not in leftovers(graph)


def test_the_search_takes_no_size_for_a_knob():
    names = {knob.name for knob in space_of(seed_for(narrowed(DIFFUSION), RECIPES, **PLAN)).knobs}
    assert {name for name in names if not name.startswith(("BLOCK", "num_"))} == {
        "EXTRA_N",
        "SPLIT",
        "TURNED",
        "TMA",
        "TMA_OUT",
        "PDL",
        "PREFETCH",
        "EARLY",
        "LIBRARY",
    }


@slow
def test_the_batch_may_be_a_range():
    sets = "\n\ndef get_input_sets():\n    return [[randn(n, 32, 6, 8).half()] for n in (1, 2, 7)]\n"
    layers = (
        "nn.Conv2d(32, 32, 3, padding=1); nn.GroupNorm(4, 32); nn.Conv2d(32, 32, 3, groups=32); nn.Conv2d(32, 8, 1)"
    )
    source = narrowed(Snippet("randn(7, 32, 6, 8)", "self.d(self.c(self.b(self.a(x)).relu()))", layers)).source + sets
    seed, applied = seed_of(source, ["half_convolutions", "depthwise"], **PLAN)
    assert applied == ("half_convolutions", "depthwise")
    assert_agrees(seed, tolerance=3e-3)


CHANNELS_FIRST = {
    "convolutions": Snippet(
        "randn(2, 5, 9, 8)",
        "F.max_pool2d(self.b(self.a(x)).relu(), 2)",
        "nn.ConvTranspose2d(5, 12, 3, 2); nn.GroupNorm(3, 12)",
    ),
    "channel_mixing": Snippet("randn(2, 19, 33)", "F.gelu(self.a(x * x))", "nn.Conv1d(19, 21, 1)"),
}


@slow
@pytest.mark.parametrize("recipe", CHANNELS_FIRST)
def test_channels_first_layers_take_16_bits_too(recipe, monkeypatch):
    monkeypatch.setattr(packed, "_LEAST_ELEMENTS", 0)
    seed = seed_for(narrowed(CHANNELS_FIRST[recipe], "bfloat16"), recipe, **H100)
    assert "PLANES=1" not in seed and "tf32x3" not in seed
    assert_accurate(seed, calls=1)


def test_a_depthwise_tile_has_twice_the_channels_in_16_bits():
    snippet = Snippet(f"randn(2, 128, 9, 9){LAST}", "self.a(x)", "nn.Conv2d(128, 128, 3, groups=128)")
    seeds = [load(seed_for(each, "depthwise", **PLAN)) for each in (snippet, narrowed(snippet))]
    assert [each.FUSED_CONV2D_KERNEL_KNOBS["BLOCK_C"] for each in seeds] == [32, 64]

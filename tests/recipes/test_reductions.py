import pytest
import torch

import kopt.hw.cpu
from tests.recipes.snippets import H100, Snippet, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import load, seed_of

RMS = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)"
CENTRED = "d = x - x.mean(-1, keepdim=True); d / torch.sqrt((d**2).mean(-1, keepdim=True) + 1e-5)"
WITH_INFINITIES = (
    "randn(4, {0}).index_fill(1, torch.arange({0} // 2), -math.inf).index_fill(0, torch.tensor(1), -math.inf)"
)
LONG = 20011

QUICK = {
    "residual rms norm": Snippet(
        "randn(3, 7, 333), randn(3, 7, 333)", f"x = x + y; F.silu({RMS} * self.a), x", "nn.Parameter(randn(333))"
    ),
    "long layer norm far from zero": Snippet(f"randn(3, {LONG}) + 300", "self.a(x)", f"nn.LayerNorm({LONG})"),
    "batch norm, pool, group norm": Snippet(
        "randn(5, 6, 9, 11) + 2", "self.b(F.max_pool2d(self.a(x).tanh(), 2))", "nn.BatchNorm2d(6); nn.GroupNorm(2, 6)"
    ),
    "long softmax with infinities": Snippet(WITH_INFINITIES.format(LONG), "x.softmax(1)"),
    "cross entropy": Snippet("randn(37, 101), randint(0, 101, (37,))", "F.cross_entropy(x, y, ignore_index=3)"),
    "reversed cumsum": Snippet("randn(3, 5003)", "x.flip(1).cumsum(1).flip(1)"),
}
THOROUGH = {
    "layer norm by hand": Snippet("randn(9, 77) + 50", CENTRED),
    "long layer norm by hand": Snippet(f"randn(2, {LONG}) + 50", CENTRED),
    "layer norm of two dimensions": Snippet("randn(3, 5, 7)", "F.gelu(self.a(x))", "nn.LayerNorm((5, 7), bias=False)"),
    "layer norm then pool": Snippet("randn(2, 3, 4, 6, 10)", "F.avg_pool3d(self.a(x + 1), 2)", "nn.LayerNorm(10)"),
    "built-in rms norm": Snippet("randn(5, 130)", "self.a(x)", "nn.RMSNorm(130)"),
    "rms norm in bfloat16": Snippet("randn(5, 130).bfloat16()", f"y = x; x = x.float(); ({RMS}).type_as(y)"),
    "rms norm across channels": Snippet("randn(3, 24, 9, 7)", "x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()"),
    "transposed input": Snippet("randn(45, 7).t()", "x.log_softmax(1)"),
    "group norm": Snippet("randn(3, 12, 41, 53)", "F.hardswish(self.a(x * x.sigmoid()))", "nn.GroupNorm(3, 12)"),
    "group norm, channels last": Snippet(
        "randn(3, 41, 53, 12).permute(0, 3, 1, 2)", "self.a(x).mean((2, 3))", "nn.GroupNorm(3, 12)"
    ),
    "group norm of features": Snippet("randn(9, 60)", "self.a(x).min(1, keepdim=True)[0] + x", "nn.GroupNorm(5, 60)"),
    "group norm, residual, logsumexp": Snippet(
        "randn(2, 6, 80, 90)", "(x + self.a(x).tanh()).logsumexp(1, keepdim=True)", "nn.GroupNorm(2, 6)"
    ),
    "instance norm": Snippet("randn(2, 3, 17, 19)", "self.a(x).amax(1)", "nn.InstanceNorm2d(3, affine=True)"),
    "long batch norm": Snippet(
        "randn(7, 3, 71, 73) + 9", "x = self.a(x); x - x.mean((2, 3), True)", "nn.BatchNorm2d(3)"
    ),
    "batch norm of features": Snippet("randn(1100, 37)", "self.a(x).softmax(1)", "nn.BatchNorm1d(37, momentum=0.3)"),
    "batch norm in eval mode": Snippet("randn(4, 5, 6)", "self.a(x).sum(2)", "nn.BatchNorm1d(5)", training=False),
    "softmax with infinities": Snippet(WITH_INFINITIES.format(70), "x.softmax(1), x.logsumexp(1)"),
    "long logsumexp with infinities": Snippet(WITH_INFINITIES.format(LONG), "(x * 100).logsumexp(1)"),
    "masked softmax": Snippet("randn(2, 5, 9), rand(5, 9) > 0.8", "(x / 3).masked_fill(y, -math.inf).softmax(-1)"),
    "softmax then two pools": Snippet("randn(2, 5, 14, 10)", "F.max_pool2d(F.max_pool2d(x.softmax(1), 2), 2)"),
    "softmax over a view": Snippet("randn(2, 3, 50, 60)", "x.view(2, 3, -1).softmax(2).view(2, 3, 50, 60) * 2"),
    "overlapping pool": Snippet("randn(2, 3, 17, 12)", "F.max_pool2d(x, 3, 2).sum(1)"),
    "adaptive pool": Snippet("randn(2, 3, 12, 10)", "F.adaptive_avg_pool2d(x.relu(), (3, 1)).flatten(1)"),
    "maximum with a NaN": Snippet("randn(3, 9000).index_fill(0, torch.tensor(1), math.nan)", "x.max(1).values"),
    "middle dimension": Snippet("randn(3, 1300, 37)", "x.sum(1), x.amin(1)"),
    "whole tensor": Snippet("randn(301, 1003)", "x / torch.norm(x, p='fro')"),
    "normalize": Snippet("randn(6, 45)", "F.normalize(x, dim=1) + F.normalize(x, p=1, dim=0)"),
    "variance": Snippet("randn(6, 45, 3)", "v, m = torch.var_mean(x, 1); v + m + x.std(1, unbiased=False)"),
    "square matrix and its transpose": Snippet("randn(9, 9)", "(x - x.mean(1)).softmax(0) + x.transpose(0, 1)"),
    "dimension of size one": Snippet("randn(5, 1)", "x.logsumexp(1) + x.softmax(1).sum(1) + x.var(1, correction=0)"),
    "masked cumsum": Snippet("randn(3, 77), rand(3, 77) > 0.5", "(x * y).cumsum(1)"),
    "strided cumprod": Snippet("1 + randn(2100, 19) / 99", "x.cumprod(0)"),
    "regression losses": Snippet(
        "randn(70, 301), randn(70, 301)", "F.mse_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y, delta=0.3)"
    ),
    "divergence": Snippet("rand(9, 31), rand(9, 31).round()", "F.kl_div(x.log(), y, reduction='batchmean')"),
    "binary entropy": Snippet(
        "randn(9, 31), rand(9, 31)", "F.binary_cross_entropy_with_logits(x, y) + F.binary_cross_entropy(x.sigmoid(), y)"
    ),
    "weighted cross entropy": Snippet("randn(4, 7, 5), randint(0, 7, (4, 5)), rand(7)", "F.cross_entropy(x, y, z)"),
    "smoothed cross entropy": Snippet(
        f"randn(3, {LONG}), randint(0, {LONG}, (3,))", "F.cross_entropy(x, y, reduction='none', label_smoothing=0.1)"
    ),
    "soft cross entropy": Snippet("randn(6, 11), rand(6, 11)", "F.cross_entropy(x, y, label_smoothing=0.2)"),
    "likelihood": Snippet("randn(6, 11), randint(0, 11, (6,))", "F.nll_loss(x.log_softmax(1), y, reduction='sum')"),
    "triplets": Snippet("randn(9, 33), randn(9, 33), randn(9, 33)", "F.triplet_margin_loss(x, y, z, swap=True)"),
    "cosine": Snippet("randn(9, 33), randn(1, 33)", "F.cosine_similarity(x, y)"),
}
CASES = QUICK | THOROUGH
NAMES = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)]
GPU_PLAN = {**H100, "units": 8, "chosen": {"long rows": "two passes"}}  # on a CPU, no program can wait for another


@pytest.fixture
def cpu():
    kopt.hw.cpu.activate()


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_float64(cpu, name):
    assert_accurate(seed_for(CASES[name], "reductions"), training=CASES[name].training)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("long", "group", "whole", "middle"))])
def test_the_plan_for_a_gpu_agrees_too(cpu, name):
    assert_accurate(seed_for(CASES[name], "reductions", **GPU_PLAN), calls=1)


@pytest.mark.gpu
# A scan of too few rows to fill a GPU is left to the library.
@pytest.mark.parametrize("name", [name for name in CASES if name != "strided cumprod"])
def test_agrees_with_float64_on_a_gpu(name):
    assert_accurate(seed_for(CASES[name], "reductions", "cuda"), "cuda", CASES[name].training)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["long layer norm by hand", "long softmax with infinities"])
def test_teams_agree_with_float64(name):
    seed = seed_for(CASES[name], "reductions", "cuda", chosen={"long rows": "teams"})
    assert "exchange_states(" in seed
    assert_accurate(seed, "cuda", floor=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_leaves_only_the_batch_counter_to_pytorch(name):
    assert set(leftovers(rewritten(CASES[name], "reductions"))) <= {"add_"}


@pytest.mark.parametrize(
    ("snippet", "kernels"),
    [
        (Snippet("randn(4096, 1000)", CENTRED), 1),
        (Snippet("randn(64, 400000)", "x.softmax(1)"), 1),
        (Snippet("randn(64, 16, 30, 30)", "F.max_pool2d(x.softmax(1), 2)"), 1),
        (Snippet("randn(9000, 9000), randn(9000, 9000)", "F.mse_loss(x, y)"), 2),
    ],
)
def test_takes_the_fewest_passes_on_a_gpu(snippet, kernels):
    [launch] = rewritten(snippet, "reductions", **H100).launches()
    assert launch.target.launcher.source.count("@triton.jit") == kernels


def test_addresses_beyond_two_billion_elements_are_64_bit():
    for rows, is_wide in ((40_000, True), (400, False)):
        [launch] = rewritten(Snippet(f"randn({rows}, 65535)", "x.sum(1)"), "reductions").launches()
        assert ("tl.int64" in launch.target.launcher.source) == is_wide


@pytest.mark.parametrize(
    "snippet",
    [
        Snippet("randn(4, 9).double()", "x.softmax(1)"),
        Snippet("randint(0, 9, (4, 9))", "x.sum(1)"),
        Snippet("randn(4, 9)", "x.max(1)[1]"),
        Snippet("randn(0, 9)", "x.sum(1)"),
        Snippet("randn(4, 9)", "torch.linalg.norm(x, 2)"),
    ],
)
def test_declines_what_it_cannot_repeat(snippet):
    assert not rewritten(snippet, "reductions").launches()


@pytest.mark.parametrize("bad", [101, -1])
def test_a_class_that_does_not_exist_raises_as_it_does_in_torch(cpu, bad):
    candidate, target = load(seed_for(QUICK["cross entropy"], "reductions")).ModelNew(), torch.full((37,), 3)
    target[20] = bad
    with torch.no_grad(), pytest.raises(IndexError, match="index out of range"):
        candidate(torch.randn(37, 101), target)


def test_a_kernel_takes_the_names_of_its_inputs_unless_it_uses_them_itself(cpu):
    source = Snippet("randn(4, 9), randn(4, 9)", "(y * x.sigmoid()).sum(1)").source
    source = source.replace("x, y=None", "gate, tile=None").replace("y * x.", "tile * gate.")
    seed, _ = seed_of(source, ["reductions"])
    assert "def fused_sum_sigmoid_mul(gate, x):" in seed and '"""Fuses sigmoid, mul, sum."""' in seed
    assert_accurate(seed, calls=1)


def test_does_not_move_a_read_past_a_write(cpu):
    snippet = Snippet("randn(4, 9)", "x = x * 1; y = x.softmax(1); x.t().mul_(2); y + x")
    assert_accurate(seed_for(snippet, "reductions"))

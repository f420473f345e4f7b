import random

import pytest
import torch

from kopt.synth.kernels.conv import recipe as convolutions
from tests.recipes.modules import TENSOR_CORES, assert_exact, built, pair, results, task


def case(name, forward, shape, conv, *others, quick=False, **members):
    source = task(forward, shape, *others, conv=f"nn.{conv}", **members)
    return pytest.param(source, id=name, marks=() if quick else pytest.mark.slow)


CASES = [
    case(
        "chain",
        "F.mish(self.conv(x) * self.g) + y",
        (2, 5, 9, 11),
        "Conv2d(5, 19, 3)",
        (2, 19, 7, 9),
        g="parameter(19, 1, 1)",
        quick=True,
    ),
    case("1-D", "self.conv(torch.sigmoid(x))", (3, 3, 41), "Conv1d(3, 70, 4, 3, 2, 2)"),
    case("same", "self.conv(x)", (1, 9, 6, 7), "Conv2d(9, 7, (2, 4), padding='same', bias=False)"),
    case("long sum", "self.conv(x)", (1, 130, 9), "Conv1d(130, 33, 5)"),
    case("channels-last input", "self.conv(x.permute(0, 3, 1, 2))", (2, 7, 6, 70), "Conv2d(70, 35, 3, 2, 1)"),
    case(
        "transposed", "self.conv(x).tanh() * y", (2, 5, 4, 7), "ConvTranspose2d(5, 6, 3, 2, 1, 1)", (8, 14), quick=True
    ),
    case("shifted phases", "self.conv(x)", (2, 9, 5, 4), "ConvTranspose2d(9, 17, 4, 2, 1)"),
    case("phases without taps", "self.conv(x)", (2, 3, 5, 4), "ConvTranspose2d(3, 5, 2, 3, 0, 2, dilation=2)"),
    case("transposed 3-D", "self.conv(x).logsumexp(1) * 2", (2, 3, 3, 4, 5), "ConvTranspose3d(3, 5, 3, 2, 1)"),
    case("pool", "F.max_pool2d(self.conv(x) - 1, (2, 3)).tanh()", (2, 3, 11, 13), "Conv2d(3, 21, 3, 1, 1)", quick=True),
    case(
        "softmax, pools",
        "F.max_pool3d(F.max_pool3d(self.conv(x).softmax(1), 2), (1, 1, 1))",
        (2, 3, 7, 6, 9),
        "Conv3d(3, 5, 3)",
    ),
    case(
        "pool of phases",
        "F.avg_pool2d(self.conv(x).relu(), (2, 4)).log_softmax(1)",
        (2, 4, 5, 7),
        "ConvTranspose2d(4, 9, 5, 2, 2)",
    ),
    case("least along an axis", "self.conv(x).min(2)[0].softmax(1) + y", (2, 3, 6, 5, 7), "Conv3d(3, 7, 3)", (7, 3, 1)),
    case("channels, then pool", "F.avg_pool2d(self.conv(x).amax(1, True), 2)", (2, 3, 9, 8), "Conv2d(3, 7, 2)"),
    case("mean", "F.adaptive_avg_pool2d(F.gelu(self.conv(x)), 1)", (2, 3, 14, 13), "Conv2d(3, 18, 3)"),
    case("pool and sum", "F.max_pool1d(self.conv(x), 4).sum((1, 2))", (3, 3, 300), "Conv1d(3, 18, 3)"),
    case(
        "batch norm",
        "self.norm(self.conv(x).relu()) * 2",
        (3, 3, 7, 6),
        "ConvTranspose2d(3, 5, 3, 2)",
        norm="nn.BatchNorm2d(5)",
        quick=True,
    ),
    case(
        "group norm",
        "h = self.conv(x); (h + self.norm(h).tanh()).logsumexp(1, True)",
        (2, 3, 13, 12),
        "Conv2d(3, 6, 3)",
        norm="nn.GroupNorm(2, 6)",
    ),
    case(
        "stored for its norm", "self.norm(self.conv(x))", (2, 33, 7, 6), "Conv2d(33, 6, 3)", norm="nn.InstanceNorm2d(6)"
    ),
    case(
        "mean of a norm",
        "self.norm(self.conv(x)).mean((2, 3))",
        (2, 3, 7, 6),
        "Conv2d(3, 6, 3)",
        norm="nn.GroupNorm(3, 6)",
    ),
    case(
        "norm and pool before",
        "self.conv(F.avg_pool2d(self.norm(x + 9).relu(), 2))",
        (3, 5, 9, 7),
        "Conv2d(5, 6, 1)",
        norm="nn.BatchNorm2d(5)",
    ),
    case(
        "pool before a wide kernel", "self.conv(F.avg_pool2d(x.relu(), (3, 2)))", (2, 5, 13, 9), "Conv2d(5, 6, 3, 1, 1)"
    ),
]


@pytest.fixture
def on_planes(monkeypatch):
    monkeypatch.setattr(convolutions, "_LEAST_ELEMENTS", 0)
    return lambda source, **context: built(source, ["convolutions"], **TENSOR_CORES, **context)


@pytest.mark.parametrize("source", CASES)
def test_split_planes_are_as_accurate_as_fp32(source, on_planes):
    seed = on_planes(source)
    assert "torch.conv" not in seed.source.partition("class ModelNew")[2]
    assert_exact(seed)


@pytest.mark.slow
@pytest.mark.parametrize("source", [CASES[0], CASES[5], CASES[16]])
def test_fp32_kernel(source):
    assert_exact(built(source, ["convolutions"], chosen={"convolutions": "fp32"}))


def test_one_plane_has_the_error_of_tf32_at_any_magnitude(on_planes):
    seed = on_planes(
        task("self.conv(x)", (6, 5, 9, 8), conv="nn.Conv2d(5, 70, 3, bias=False)"),
        cudnn_tf32=True,
        chosen={"convolutions": "rounded"},
    )
    candidate, reference = pair(seed)
    x = torch.randn(6, 5, 9, 8) * torch.tensor([1e-25, 1e-3, 1, 300, 1e25, 1]).view(6, 1, 1, 1)
    x[5, 2, 4, 4], x[5, 0, 0, 0] = float("inf"), float("nan")
    (got, _), (wanted, _) = results(seed, candidate, reference, [x])
    for sample in range(5):
        assert (got[sample] - wanted[sample]).double().norm() <= 4e-4 * wanted[sample].double().norm()
    torch.testing.assert_close(got[5], wanted[5], equal_nan=True, atol=3e-3, rtol=0)


def test_a_grouped_convolution_is_left_alone(on_planes):
    with pytest.raises(AssertionError):
        on_planes(task("self.conv(x)", (2, 4, 9), conv="nn.Conv1d(4, 6, 3, groups=2)"))


def random_task(rng):
    rank, is_transposed = rng.randint(1, 3), rng.random() < 0.5

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    inputs, outputs = rng.choice((1, 3, 8, 21)), rng.choice((1, 2, 16, 37, 65))
    stride = each(1, 2, 2, 3, 4) if is_transposed else each(1, 1, 2)
    conv = f"nn.Conv{'Transpose' * is_transposed}{rank}d({inputs}, {outputs}, {each(1, 2, 3)}, {stride}, {each(0, 1)}, "
    conv += f"dilation={each(1, 1, 2)})"
    window = stride if is_transposed else each(1, 2, 3)
    steps = ["h = h * self.gain", "h = h.softmax(1)", f"h = F.max_pool{rank}d(h, {window})", "h = self.norm(h)"]
    steps = [*rng.sample(steps, rng.randint(0, 3)), rng.choice(("h", "h", "h.amin(1)", "h.mean(-1)", "h.abs().sum()"))]
    return task(
        "; ".join(["h = self.conv(x)", *steps]),
        (rng.choice((1, 2, 3)), inputs, *(each(4, 5, 6) if is_transposed else each(9, 10, 13))),
        conv=conv,
        gain=f"parameter({outputs}{', 1' * rank})",
        norm=f"nn.BatchNorm{rank}d({outputs})",
    )


@pytest.mark.slow
@pytest.mark.parametrize("number", range(6))
def test_random_shapes_and_knobs(number, on_planes):
    rng = random.Random(number)
    seed = on_planes(random_task(rng))
    for name, knobs in vars(seed).items():
        if name.endswith("_KNOBS"):
            choices = vars(seed)[name.replace("_KNOBS", "_CHOICES")]
            knobs.update({knob: rng.choice(allowed) for knob, allowed in choices.items()})
    assert_exact(seed, tolerance=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("source", CASES)
def test_on_a_gpu(source, monkeypatch):
    monkeypatch.setattr(convolutions, "_LEAST_ELEMENTS", 0)
    assert_exact(built(source, ["convolutions"], device="cuda", cudnn_tf32=False), tolerance=5e-6, device="cuda")

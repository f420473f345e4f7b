import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kopt.synth.rewrites import simpler_matmuls
from tests.recipes.modules import assert_exact, built, pair, task
from tests.recipes.snippets import Snippet, assert_accurate
from tests.synth.helpers import seed_of

FC = {"fc": "nn.Linear(13, 11)"}

# Each recipe, the most of the original's matmuls that may be left, and the module.
REWRITES = {
    "sum of outputs": ("moved_sums", 0, task("((x @ self.w.T) / 2).sum(1, True) * 3", (5, 13), w="parameter(11, 13)")),
    "mean past shifts": (
        "moved_sums",
        0,
        task("(y - (self.fc(x) - self.s) * y + 2).mean(-1)", (3, 5, 13), (5, 1), **FC, s="parameter(11)"),
    ),
    "sum of samples": ("moved_sums", 0.2, task("(self.fc(x) * self.s).sum(1)", (3, 7, 13), **FC, s="parameter(11)")),
    "sum of everything": ("moved_sums", 0, task("(self.fc(x) + 4).sum()", (7, 13), **FC)),
    "mean of places": (
        "moved_sums",
        0,
        task("F.adaptive_avg_pool2d(self.c(x), 1)", (2, 3, 12, 9), c="nn.Conv2d(3, 5, 3, (2, 3), 1, (2, 1))"),
    ),
    "transposed places": (
        "moved_sums",
        0,
        task("(self.c(x) * 2).mean((2, 3))", (2, 3, 7, 5), c="nn.ConvTranspose2d(3, 5, 3, 2, 1, 1)"),
    ),
    "one axis": (
        "moved_sums",
        0.2,
        task("self.c(x).mean(2, True)", (2, 3, 11, 4, 5), c="nn.ConvTranspose3d(3, 5, 3, 1, 1)"),
    ),
    "sum of channels": ("moved_sums", 0.2, task("self.c(x).sum(1)", (2, 3, 9), c="nn.Conv1d(3, 7, 3, padding='same')")),
    "pool before 1x1": ("moved_pools", 0.25, task("F.avg_pool2d(self.c(x), 2)", (2, 3, 9, 7), c="nn.Conv2d(3, 5, 1)")),
    "pool in the kernel": (
        "moved_pools",
        0.6,
        task("F.avg_pool2d(self.c(x), (2, 3))", (2, 3, 19, 17), c="nn.Conv2d(3, 5, 3, (2, 1), 1)"),
    ),
    "pool of outputs": ("moved_pools", 0.3, task("F.avg_pool1d(self.fc(x).unsqueeze(1), 3)", (5, 13), **FC)),
    "maximum first": (
        "moved_pools",
        1,
        task(
            "F.max_pool2d(self.c(x).tanh() * 2 + self.s, 2)",
            (2, 3, 9, 7),
            c="nn.Conv2d(3, 5, 3)",
            s="parameter(5, 1, 1)",
        ),
    ),
    "norm after groups": (
        "folded_norms",
        1,
        task("self.n(self.c(x))", (2, 4, 9, 7), c="nn.Conv2d(4, 6, 3, groups=2, bias=False)", n="nn.BatchNorm2d(6)"),
    ),
    "norm after transposed": (
        "folded_norms",
        1,
        task(
            "self.n(self.c(x) / 3)", (2, 4, 9), c="nn.ConvTranspose1d(4, 6, 3, 2)", n="nn.BatchNorm1d(6, affine=False)"
        ),
    ),
    "norm after linear": (
        "folded_norms",
        1,
        task("self.n(self.fc(x) * self.s)", (5, 13), **FC, s="parameter(11)", n="nn.BatchNorm1d(11)"),
    ),
    "norm after an activation": (
        "folded_norms",
        1,
        task("self.n(self.c(x).relu())", (2, 4, 9), c="nn.Conv1d(4, 6, 3)", n="nn.BatchNorm1d(6)"),
    ),
    "diagonal factors": ("simpler_matmuls", 0, task("torch.diag(y) @ x @ torch.diag_embed(z)", (5, 7), (5,), (3, 7))),
    "trace": ("simpler_matmuls", 0, task("(x @ y).trace() + (y @ x).diagonal()", (5, 7), (7, 5))),
    "two layers": ("simpler_matmuls", 0.3, task("self.out(self.fc(x))", (5, 13), **FC, out="nn.Linear(11, 3)")),
    "patches as tokens": (
        "patches",
        1,
        task("self.c(x).flatten(2).transpose(1, 2) + 1", (2, 3, 9, 12), c="nn.Conv2d(3, 5, (4, 3), (4, 3))"),
    ),
    "patches of a channels-last video": (
        "patches",
        1,
        task("self.c(x.movedim(4, 1)).permute(0, 2, 3, 4, 1)", (2, 4, 6, 6, 3), c="nn.Conv3d(3, 5, 2, 2, bias=False)"),
    ),
    "one patch a sample": ("patches", 1, task("self.c(x).view(-1, 5)", (7, 3, 4, 4), c="nn.Conv2d(3, 5, 4, 4)")),
    "einsum": ("simpler_matmuls", 1, task("torch.einsum('ibjl,klb->kbij', x, y)", (2, 3, 4, 5), (6, 5, 3))),
}
WRONG_TO_REWRITE = {
    "activation between": task("self.fc(x).relu().sum(1)", (5, 13), **FC),
    "scale that varies": task("(self.fc(x) * y).sum(1)", (5, 13), (5, 11), **FC),
    "divisor": task("(y / self.fc(x)).sum(1)", (5, 13), (5, 1), **FC),
    "square": task("h = self.fc(x); (h * h).sum(1)", (5, 13), **FC),
    "second reader": task("h = self.fc(x); h.sum(1), h", (5, 13), **FC),
    "input changed meanwhile": task("h = self.fc(x); x.add_(1); h.sum(1)", (5, 13), **FC),
    "negative scale": task("F.max_pool1d(self.c(x).tanh() * -2, 2)", (2, 3, 9), c="nn.Conv1d(3, 5, 3)"),
    "overlapping windows": task("F.avg_pool1d(self.c(x), 3, 2)", (2, 3, 9), c="nn.Conv1d(3, 5, 1)"),
    "norm in training": task("self.n(self.fc(x))", (5, 13), **FC, n="nn.BatchNorm1d(11)"),
    "patches that overlap": task("self.c(x).mT", (2, 3, 9), c="nn.Conv1d(3, 5, 3, 2)"),
    "patches that are reshaped across channels": task(
        "self.c(x).reshape(2, 3, 5)", (2, 3, 9), c="nn.Conv1d(3, 5, 3, 3)"
    ),
    "bottleneck": task("self.out(self.fc(x))", (5, 13), fc="nn.Linear(13, 2)", out="nn.Linear(2, 13)"),
}


def flops_of(module, inputs):
    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize(("recipe", "share", "source"), REWRITES.values(), ids=REWRITES)
def test_same_result_from_less_work(recipe, share, source, monkeypatch):
    monkeypatch.setattr(simpler_matmuls, "_LEAST_EINSUM", 0)
    seed = built(source, [recipe], training=False)
    assert_exact(seed, training=False)
    candidate, reference = pair(seed, training=False)
    inputs = seed.get_inputs()
    with torch.no_grad():
        candidate(*inputs)
        assert flops_of(candidate, inputs) <= share * flops_of(reference, inputs)


SIXTEEN_BITS = {
    # The inputs' sum is past fp16's largest number, though no value of the module is.
    "moved_sums": Snippet("rand(3000, 13).{0} * 100", "self.a(x).mean(0)", "nn.Linear(13, 11).{0}"),
    "moved_pools": Snippet("randn(2, 3, 19, 17).{0}", "F.avg_pool2d(self.a(x), 2)", "nn.Conv2d(3, 5, 3).{0}"),
    "folded_norms": Snippet("randn(2, 4, 9).{0}", "self.b(self.a(x))", "nn.Conv1d(4, 6, 3).{0}; nn.BatchNorm1d(6).{0}"),
    "simpler_matmuls": Snippet("randn(50, 70).{0} * 9", "(x @ x.T).diagonal()"),
    "patches": Snippet("randn(2, 3, 8, 8).{0}", "self.a(x).relu()", "nn.Conv2d(3, 5, 4, 4).{0}"),
}


@pytest.mark.parametrize("dtype", ["half()", "bfloat16()"])
@pytest.mark.parametrize("recipe", SIXTEEN_BITS)
def test_is_as_accurate_as_the_module_in_16_bits(recipe, dtype):
    source = SIXTEEN_BITS[recipe].source.format(dtype)
    seed, applied = seed_of(source, [recipe], training=False)
    assert applied == (recipe,)
    assert_accurate(seed, training=False)


@pytest.mark.parametrize("source", WRONG_TO_REWRITE.values(), ids=WRONG_TO_REWRITE)
def test_left_alone(source):
    _, applied = seed_of(source, ["moved_sums", "moved_pools", "folded_norms", "simpler_matmuls", "patches"])
    assert applied == ()

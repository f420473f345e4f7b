"""Seeded random programs of views, reductions and pointwise calls, under plans that cut them in different ways."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import kopt.hw.cpu
from kopt.records.target import target_of
from kopt.synth.kernels.reduction import fusing
from kopt.synth.kernels.reduction.schedule import Limits
from tests.recipes.snippets import Snippet, assert_accurate, seed_for


def random_step(rng, x):
    dim, other = (rng.randrange(x.dim()) for _ in range(2))
    dims = tuple(rng.sample(range(x.dim()), rng.randint(1, x.dim())))
    factor = rng.choice([each for each in (1, 2, 3, 4) if x.shape[dim] % each == 0])
    return rng.choice(
        [
            f"x.softmax({dim}) * 9",
            f"x - x.mean({dims}, True)",
            f"x / (x.var({dims}, correction=0, keepdim=True) + 1)",
            f"x.logsumexp({dims}, True)",
            f"x.amax({dim}, True) + x.sum({other}, True)",
            f"x.sum({dim})",
            f"x.cumsum({dim})",
            f"x.flip({dim})",
            f"x.transpose({dim}, {other})",
            f"x.unflatten({dim}, ({factor}, -1))",
            f"x.flatten({min(dim, other)}, {max(dim, other)})",
            "x + y",
            "x * y.amin(-1, True)",
            "x.tanh()",
            "F.layer_norm(x, x.shape[-1:], eps=0.1)",
            "F.group_norm(x, 2, eps=0.1)",
            "F.batch_norm(x, None, None, training=True, eps=0.1)",
            "F.max_pool2d(x, 2)",
            "F.avg_pool1d(x, 3, 2)",
        ]
    )


def random_snippet(rng):
    shape = [rng.choice([1, 2, 4, 6, 6, 7, 12, 35]) for _ in range(rng.randint(2, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([6, 70, 300])
    x = y = torch.empty(shape, device="meta").sum(0, keepdim=True).expand(shape)
    steps = []
    for _ in range(rng.randint(3, 9)):
        step = random_step(rng, x)
        try:
            result = eval(step, {"F": F, "x": x, "y": y})
        except (RuntimeError, ValueError, IndexError):
            continue  # these shapes do not allow it
        if result.dim() and 0 < result.numel() < 2**21:
            x = result
            steps += [f"x = {step}", *["y = x"] * (rng.random() < 0.25)]
            y = x if steps[-1] == "y = x" else y
    return Snippet(f"randn({shape}), randn({shape})", "; ".join([*steps, "x + 1, y + 1, x.square().sum(-1) + 1"]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_float64(monkeypatch, seed):
    kopt.hw.cpu.activate()
    rng = random.Random(seed)
    snippet = random_snippet(rng)
    monkeypatch.setattr(fusing, "Limits", functools.partial(Limits, largest_tile=rng.choice([32, 256, 16384])))
    plan = {"target": target_of(rng.choice(["cpu", "sm_90"])), "units": rng.choice([1, 16])}
    print(snippet, plan)
    assert_accurate(seed_for(snippet, "reductions", chosen={"long rows": "two passes"}, **plan), floor=2e-5, calls=1)

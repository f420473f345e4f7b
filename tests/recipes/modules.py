"""Writes small tasks in one line, and checks a recipe's seed against the same module in float64."""

import copy

import torch
from torch.utils import _pytree as pytree

import kopt
from kopt.hw import cpu
from kopt.records.target import target_of
from tests.synth.helpers import assert_close, load, seed_of

# With these, recipes write what they would for a GPU's tensor cores, and the CPU backend runs it.
TENSOR_CORES = {"target": target_of("sm_80"), "units": 2}

_TASK = """
import torch
import torch.nn.functional as F
from torch import nn


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}

    def forward(self, {names}):
        {forward}


def get_init_inputs():
    return []


def get_inputs():
    return [{inputs}]
"""


def task(forward, *inputs, **members):
    """Inputs, named x, y and z, are shapes or expressions. `forward` is statements, of which the last is returned."""
    *statements, result = forward.split("; ")
    return _TASK.format(
        members="\n".join(f"        self.{name} = {made}" for name, made in members.items()),
        names=", ".join("xyz"[: len(inputs)]),
        forward="; ".join([*statements, f"return {result}"]),
        inputs=", ".join(each if isinstance(each, str) else f"torch.randn({each})" for each in inputs),
    )


def built(source, recipes, training=True, device="cpu", **context):
    """The seed as a Python module. Every one of `recipes` must have matched."""
    if device == "cpu":
        cpu.activate()
    seed, applied = seed_of(source, recipes, device, training, **context)
    assert set(applied) == set(recipes)
    module = load(seed)
    module.source = seed
    return module


def pair(seed, training=True, device="cpu"):
    """The candidate and the original."""
    with torch.device(device):
        candidate, reference = seed.ModelNew().train(training), seed.Model().train(training)
    return candidate, reference


def results(seed, candidate, reference, inputs):
    """What each gives and leaves in its buffers; the original runs in float64, and the candidate may not call it."""
    candidate.load_state_dict(reference.state_dict())
    exact = seed.Model().to(inputs[0].device).double().train(reference.training)
    exact.load_state_dict(reference.state_dict())
    with torch.no_grad():
        wanted = exact(*(each.double() for each in inputs)), dict(exact.named_buffers())
        got = candidate(*copy.deepcopy(inputs)), dict(candidate.named_buffers())
    assert kopt.stats(candidate).reasons == {}
    return got, pytree.tree_map(lambda each: each.float() if each.is_floating_point() else each, wanted)


def assert_exact(seed, tolerance=2e-6, training=True, device="cpu"):
    """Twice, with every weight and statistic changed in between."""
    torch.manual_seed(0)
    candidate, reference = pair(seed, training, device)
    for _ in range(2):
        for tensor in reference.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * 0.2 * (tensor.abs().mean() + 0.1))
        with torch.device(device):
            inputs = seed.get_inputs()
        assert_close(*results(seed, candidate, reference, inputs), tolerance)

"""A short step runs both passes from tapes, and ahead of the guard's check."""

from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kopt.runtime import Differentiable, Tapes
from tests.synth.helpers import load

FILE = """
import torch
import triton
import triton.language as tl
from kopt.export.runtime.support import _strided

calls = []

@triton.jit
def multiply(x, y, out):
    at = tl.arange(0, 32)
    tl.store(out + at, tl.load(x + at) * tl.load(y + at))

def product(x, y):
    out = torch.empty_like(x)
    multiply.run(x, y, out, grid=(1,), warmup=False)  # on a CPU, `multiply[grid]` would not go through `run`
    return out

def compute(device, weights, prepared, x):
    calls.append("forward")
    return product(x, weights["gain"]), x

def backward(device, weights, prepared, given):
    calls.append("backward")
    x, cotangent = given
    cotangent = _strided(cotangent, (1,))
    return product(cotangent, weights["gain"]), product(cotangent, x)
"""
ROW = (torch.float32, (32,))


@pytest.fixture
def step(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the active driver is the GPU's")
    file, gain = load(FILE), torch.randn(32, device=device, requires_grad=True)
    tables = {"inputs": {"args[0]": ROW}, "weights": {"gain": ROW}, "gradients": ("args[0]", "gain")}
    options = {"outputs": 1, "differentiable": (0,), "rereads": ("gain",), "launch": Tapes}
    step = Differentiable(file.compute, backward=file.backward, device=device.type, **tables, **options)
    return file, gain, step.bind([gain], gain.device)


@torch.enable_grad()
def test_tapes_follow_weights_overlapping_steps_and_the_cotangents_layout(step, device):
    file, gain, bound = step
    for stride in (1, 1, 0, 2, 1):
        file.calls.clear()
        gain.data.normal_()
        inputs = [torch.randn(32, device=device, requires_grad=True) for _ in range(2)]
        cotangents = [torch.randn(64, device=device).as_strided((32,), (stride,))] * 2
        both = [bound([x])[0] for x in inputs], [x * gain for x in inputs]
        torch.testing.assert_close(*((each, torch.autograd.grad(each, [*inputs, gain], cotangents)) for each in both))
    assert file.calls == []


@torch.enable_grad()
def test_a_step_that_is_called_off_leaves_nothing_in_a_checkpoint(step, device):
    _, gain, bound = step
    bound.goes_ahead, check = True, mock.Mock(side_effect=[LookupError, None, None])

    def guarded(x):
        with suppress(LookupError):
            return bound([x], check=check)[0]
        return bound([x], check=check)[0]

    x = torch.randn(32, device=device)
    checkpoint(guarded, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(gain.grad, x)

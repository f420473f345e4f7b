"""The latest call's form is known again at a glance, and nothing else passes for it."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

from kopt.export.runtime.calls import _matcher

X, Y = torch.ones(2, 3), torch.ones(3)


def test_other_tensors_of_the_same_layouts_match():
    x, y = X.clone(), Y.clone()
    for found in _matcher((X, Y), {})((x, y), {}), _matcher((X, 1), {"y": Y})((x, 1), {"y": y}):
        assert [*map(id, found)] == [id(x), id(y)]


@pytest.mark.parametrize("other", [X.double(), X.T.contiguous().T, X[:1], X.clone().requires_grad_(), None, [X]])
def test_another_tensor_does_not(other):
    assert _matcher((X, Y), {})((other, Y), {}) is None
    assert _matcher((X, 1), {})((other, 1), {}) is None


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((X, value), {"a": 0.0, "b": 0.0}) for value in (True, 1.0, 2, Y)]
    + [
        ((X, 1), {"a": -0.0, "b": 0.0}),
        ((X, 1), {"b": 0.0, "a": 0.0}),
        ((X, 1, 0.0, 0.0), {}),
        ((X,), {"a": 0, "b": 0}),
    ],
)
def test_other_arguments_do_not(args, kwargs):
    assert _matcher((X, 1), {"a": 0.0, "b": 0.0})(args, kwargs) is None


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, forward_ad.dual_level, lambda: torch.autocast("cpu")]
)
def test_another_mode_does_not(mode):
    match = _matcher((X,), {})
    for context, matches in (mode(), False), (contextlib.nullcontext(), True):
        with context:
            assert bool(match((X,), {})) == matches

"""Whole models whose `run` trains."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import kopt
from kopt.api.saved import apply_bundles
from kopt.backend.recording.session import survey
from tests.backend.quick import bundles_for, recorded
from tests.synth.helpers import assert_close
from tests.training.steps import plain_seed

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")


class Net(nn.Module):
    """With a frozen layer, a constant made without gradients, gradients that stop, dropout and batch statistics."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x, mask):
        h = self.norm(self.first(x))
        with torch.no_grad():
            wave = torch.arange(8.0).cos()
        h = functional.dropout(self.frozen(h * wave + mask).tanh(), 0.2)
        with torch.no_grad():
            scale = h.abs().mean()
        return {"loss": self.last(h / scale).square().mean(), "hidden": h}


def step(model, rows=6):
    torch.manual_seed(rows)
    x = torch.randn(rows, 8, requires_grad=True)
    with torch.enable_grad():
        loss = model(x, torch.randn(rows, 8))["loss"]
        loss.backward()
    return loss.detach(), x.grad, [each.grad for each in model.parameters()], dict(model.named_buffers())


def test_a_run_that_trains_leaves_the_model_and_its_optimiser_as_they_were():
    model = Net()
    optimiser = torch.optim.AdamW(model.parameters())
    step(model)
    optimiser.step()
    state = lambda: (model.state_dict(), optimiser.state_dict()["state"], [each.grad for each in model.parameters()])  # noqa: E731
    before = copy.deepcopy(state())
    assert survey(model, lambda m: (step(m), optimiser.step())).runs_backward
    assert_close(state(), before, 0)
    parts, _ = recorded(model, lambda m: (step(m), optimiser.step()))
    assert_close(state(), before, 0)
    assert sorted(each.backward for each in parts.graphs) == [False, True, True]


@pytest.mark.slow
def test_applied_kernels_train_the_models_own_weights():
    bundles = bundles_for(Net(), lambda m: [step(m, rows) for rows in (6, 9)], plain_seed)
    plain = Net()
    fast = apply_bundles(copy.deepcopy(plain), bundles)
    for rows in (6, 7):
        assert_close(step(fast, rows), step(plain, rows))
    assert (kopt.stats(fast).fast_calls, kopt.stats(fast).reasons) == (2, {})
    for model in (plain, fast):
        model.frozen.requires_grad_()
    assert_close(step(fast), step(plain))
    assert kopt.stats(fast).reasons == {"computation": 1}
    weight = weakref.ref(fast.first.weight)
    del fast, model
    gc.collect()
    assert weight() is None

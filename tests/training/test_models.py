"""Whole models whose `run` trains."""

import copy
import gc
import pickle
import weakref
from unittest import mock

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


class Head(nn.Module):
    """It returns its logits beside its loss, as the models of transformers do."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 300)

    def forward(self, x, labels):
        logits = (self.head(self.norm(x)[:, 1:]) / 3).tanh() * 3
        return {"loss": functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), "logits": logits}


BATCH = torch.linspace(-1, 1, 2 * 21 * 8).sin().view(2, 21, 8), torch.arange(40).view(2, 20)


@pytest.fixture(scope="module")
def deferring():
    with mock.patch("kopt.backend.recording.recorder._LARGE_LOGITS_BYTES", 0):
        yield


def on_the_loss(model):
    with torch.enable_grad():
        (result := model(*BATCH))["loss"].backward()
    return result


@pytest.mark.slow
@pytest.mark.parametrize("use", [lambda result: result, lambda result: result["logits"].argmax()])
def test_logits_that_a_run_reads_or_keeps_stay_in_its_graph(deferring, use):
    [graph] = recorded(Head(), lambda model: use(on_the_loss(model)))[0].graphs
    assert sorted(spec.shape[-1:] for spec in graph.pattern.outputs) == [(), (300,)]


@pytest.fixture(scope="module")
def without_logits(deferring):
    model = Head()
    [bundle] = bundles_for(model, lambda model: on_the_loss(model)["loss"].item(), plain_seed)
    assert sorted(spec.shape[-1:] for spec in bundle.binding.pattern.outputs) == [(), (8,)]
    return model, apply_bundles(copy.deepcopy(model), [bundle])


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, cotangent: cotangent * 2)


def after_a_step(model):
    result = on_the_loss(model)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    return result["logits"].detach()


def in_the_loss(model):
    result = model(*BATCH)
    (result["loss"] + Doubled.apply(result["logits"]).sin().sum() + result["logits"][:, 1].mean()).backward()


def changed_in_place(model):
    logits = model(*BATCH)["logits"]
    logits[:, 0] = 0
    logits.mul_(2).square().sum().backward()
    return logits.detach()


def as_data(model):
    logits = model(*BATCH)["logits"]
    copied = pickle.loads(pickle.dumps(logits))
    return torch.tensor(logits.tolist()), torch.from_numpy(logits.detach().numpy()), copied, logits.data_ptr() > 0


@pytest.mark.slow
@pytest.mark.parametrize("use", [after_a_step, in_the_loss, changed_in_place, as_data])
def test_logits_that_it_left_alone_are_there_for_whoever_reads_them(without_logits, use):
    plain, fast = without_logits
    fast.load_state_dict(plain.state_dict())
    results = []
    for model in (fast, copy.deepcopy(plain)):
        model.zero_grad()
        with torch.enable_grad():
            results.append((use(model), [each.grad for each in model.parameters()]))
    assert_close(*results)
    assert kopt.stats(fast).fast_calls and kopt.stats(fast).reasons == {}


@pytest.mark.slow
@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda weight: weight.data])
def test_they_are_never_computed_from_other_weights(without_logits, view):
    logits = on_the_loss(fast := without_logits[1])["logits"]
    view(fast.head.weight).mul_(2)
    assert logits.shape == (2, 20, 300)
    with pytest.raises(RuntimeError, match="only when they are read"):
        logits.sum()

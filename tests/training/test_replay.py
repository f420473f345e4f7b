"""A step that runs from CUDA graphs keeps what it saved until autograd lets go of it."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kopt
from kopt.synth.training.planner import Choice, TrainingPlanner
from tests.synth.helpers import assert_close
from tests.synth.modules import task
from tests.training.steps import loaded_task, pair_of

pytestmark = pytest.mark.gpu

MODEL = task(
    "return self.last(self.drop(self.norm(self.first(x)).tanh()))",
    "torch.randn(32, 64)",
    """
    self.first, self.last = nn.Linear(64, 64, bias=False), nn.Linear(64, 8)
    self.norm, self.drop = nn.BatchNorm1d(64), nn.Dropout(0.2)
    """,
)


@pytest.fixture(scope="module")
def built():
    with loaded_task(MODEL, "cuda") as loaded:
        planner = TrainingPlanner(loaded, "compiler")
        planner.trace()
        return pair_of(planner.make(Choice()).replayed, "cuda")[1:]


def one_after_another(model, x):
    for each in x:
        model(each).square().sum().backward()


def overlapping(model, x):
    """More than there are recordings."""
    losses = [model(each).square().sum() for each in x]
    losses[1].backward(retain_graph=True)
    model(x[0] * 2)
    sum(losses).backward()


def checkpointed(model, x):
    sum(checkpoint(model, each, use_reentrant=False).square().sum() for each in x).backward()


@pytest.mark.parametrize("work", [one_after_another, overlapping, checkpointed])
def test_it_trains_as_the_original_does(built, work, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    results = []
    for model in (pair := copy.deepcopy(built)):
        torch.manual_seed(0)
        optimiser = torch.optim.SGD(model.parameters(), 1e-3, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            with torch.enable_grad():
                work(model, x := torch.randn(4, 32, 64, device="cuda", requires_grad=True))
            optimiser.step()
        results.append((x.grad, model.state_dict()))
    assert_close(*results, 1e-4)
    assert kopt.stats(pair[1]).reasons == {} and bool(replays) == (work is not checkpointed)

import copy

import pytest
import torch
from torch import nn

from kopt.export.runtime import inline
from tests.synth.helpers import assert_close

pytestmark = pytest.mark.gpu


def inlined_class():
    scope = {"__name__": __name__}
    exec(inline("graph", "GraphReplay"), scope)
    return scope["GraphReplay"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16)
        self.calls = 0

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        y = self.norm(self.linear(x.mul_(2))) * scale
        return {"y": y, "parts": (y.sum(), None)}


class Replayed(Block):
    def __init__(self):
        super().__init__()
        self.replay = inlined_class()()

    def forward(self, *args, **kwargs):
        return self.replay(self, super().forward, *args, **kwargs)


@pytest.fixture
def pair():
    reference, replayed = Block().cuda(), Replayed().cuda()
    replayed.load_state_dict(reference.state_dict())
    with torch.no_grad():
        yield reference, replayed


def agree(reference, replayed, rows=8, **kwargs):
    results = []
    for _ in range(3):
        x = torch.randn(rows, 16, device="cuda")
        twin = x.clone()
        results.append(((replayed(twin, **kwargs), twin), (reference(x, **kwargs), x)))
        assert_close(dict(replayed.state_dict()), dict(reference.state_dict()))
    for actual, expected in results:  # earlier results must survive later calls
        assert_close(actual, expected)


def test_replays_without_running_python_and_updates_buffers_once_a_call(pair):
    agree(*pair)
    agree(*pair)
    assert pair[1].calls == 2  # the first call and its recording


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.linear.weight.mul_(-1),
        lambda module: setattr(module.linear, "weight", nn.Parameter(module.linear.weight.flip(0))),
        lambda module: setattr(module.linear.weight, "data", module.linear.weight.flip(1)),
        lambda module: setattr(module, "linear", nn.Identity()),
        lambda module: module.norm.eval(),
        lambda module: module.eval(),
    ],
)
def test_follows_changes_to_the_module(pair, change):
    agree(*pair)
    for module in pair:
        change(module)
    agree(*pair)


def test_follows_other_shapes_arguments_and_streams(pair):
    agree(*pair)
    agree(*pair, rows=5)
    agree(*pair, rows=5, scale=3.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        agree(*pair, rows=5, scale=3.0)
    with torch.inference_mode():
        agree(*pair)
    agree(*pair)


def test_a_copy_records_its_own_graph(pair):
    agree(*pair)
    agree(*copy.deepcopy(pair))
    agree(*pair)

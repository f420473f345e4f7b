"""`kopt.optimize`'s result, from a real search, follows the caller's module."""

import subprocess
import sys

import pytest

LAYERS = """
import types
import torch
from torch import nn

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 32))
        self.config = types.SimpleNamespace(temperature=2.0)

    def forward(self, x):
        return torch.tanh(self.layers(x) / self.config.temperature)
"""
# The weights lie off their alignment, as those of a mapped file do, and the winner folds them together.
SCRIPT = """
import warnings
import torch, kopt
from layers import Head

net, x = Head().eval(), torch.randn(256, 128)
for weight in net.parameters():
    weight.data = torch.cat([weight.new_zeros(2), weight.detach().flatten()])[2:].view_as(weight)
settings = {"threads": 1, "trials": 2, "out": "out", "progress": False, "library": "off"}
fast = kopt.optimize(net, (x,), **settings).module

@torch.no_grad()
def check():
    torch.testing.assert_close(fast(x), net(x), atol=1e-4, rtol=1e-4)

with warnings.catch_warnings(record=True) as caught:
    check()
    optimiser = torch.optim.AdamW(fast.parameters(), lr=1e-3, fused=True)
    net(x).square().mean().backward()
    optimiser.step()
    check()
    net.train()(3 * x + 1)
    net.eval()
    check()
    net.layers[0].weight.data += 0.05 * torch.randn(2048, 4) @ torch.randn(4, 128)
    check()
    net.config.temperature = 0.5
    check()
assert kopt.stats(fast) == kopt.Stats(4, 1, {"settings": 1}), kopt.stats(fast)
assert [str(each.message)[:22] for each in caught] == ["Head runs its original"], caught
try:
    kopt.optimize(net, (x,), **settings)
except kopt.InputError as refusal:
    print(refusal)
net.config.temperature = 2.0
torch.save(fast, "saved.pt")
"""
ELSEWHERE = """
import sys
import torch, kopt
from layers import Head
sys.path.insert(0, "moved/Head")
from best_operator import ModelNew

torch.set_grad_enabled(False)
for model in torch.load("saved.pt", weights_only=False), ModelNew().eval():
    x, before = torch.randn(256, 128), kopt.stats(model).fast_calls
    torch.testing.assert_close(model(x), Head.forward(model, x), atol=1e-4, rtol=1e-4)
    print(kopt.stats(model).fast_calls - before)
"""


pytestmark = pytest.mark.slow


def run(folder, script):
    (folder / "script.py").write_text(script)
    finished = subprocess.run([sys.executable, "-B", "script.py"], cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    (folder / "layers.py").write_text(LAYERS)
    return folder, run(folder, SCRIPT)


def test_it_follows_uncounted_updates_and_a_changed_setting_ends_its_campaign(searched):
    assert "Cannot resume Head" in searched[1]


def test_another_process_runs_it_saved_or_moved_until_its_class_is_edited(searched):
    folder, _ = searched
    (folder / "out").rename(folder / "moved")
    assert run(folder, ELSEWHERE).split() == ["1", "1"]
    (folder / "layers.py").write_text(LAYERS.replace("tanh", "sigmoid"))
    assert run(folder, ELSEWHERE).split() == ["0", "0"]

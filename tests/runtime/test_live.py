"""`kopt.optimize`'s result, from a real search, follows the caller's module."""

import subprocess
import sys

import pytest

# The weights lie off their alignment, as those of a mapped file do, and the winner folds them together.
SCRIPT = """
import types, warnings
import torch, kopt
from torch import nn

class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 32))
        self.config = types.SimpleNamespace(temperature=2.0)

    def forward(self, x):
        return torch.tanh(self.layers(x) / self.config.temperature)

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
"""


@pytest.mark.slow
def test_it_follows_uncounted_updates_and_a_changed_setting_ends_its_campaign(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "Cannot resume Head" in finished.stdout

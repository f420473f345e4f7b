"""Norms have one kernel for all their gradients, and linear layers that share an input become one."""

import re

import pytest

from tests.recipes.snippets import H100
from tests.synth.modules import task
from tests.training.steps import assert_as_exact, seed_of

BLOCK = task(
    """
    h = self.first(x)
    x = x + self.q(h) * self.k(h).sigmoid() + self.v(h).repeat(1, 1, 3)
    wide = x.float()
    h = self.gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return self.last(self.first(h))
    """,
    "torch.randn(3, 91, 24)",
    """
    self.first, self.last, self.gain = nn.LayerNorm(24), nn.RMSNorm(24), nn.Parameter(torch.randn(24))
    self.q, self.k, self.v = nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 8)
    """,
)
SETS = "\ndef get_input_sets():\n    return [[torch.randn(batch, 91, 24)] for batch in (4, 3, 7)]\n"


@pytest.mark.slow
def test_the_gradients_are_as_exact_at_any_batch_size():
    seed, applied = seed_of(BLOCK + SETS, ["packed_linears", "norms"], plain=True, **H100)
    assert applied == ("packed_linears", "norms") and len(re.findall(r"= fused_norm_backward\w*\(", seed)) == 4
    assert_as_exact(seed)


ROTATED = task(
    """
    angles = torch.arange(x.shape[-2])[:, None] * self.rates
    h = self.a(x)
    return self.b(h * h.sigmoid()) * angles.cos() + x * angles.sin()
    """,
    "torch.randn(3, 91, 24)",
    "self.a, self.b = nn.Linear(24, 24), nn.Linear(24, 24)\nself.register_buffer('rates', torch.rand(24))",
)


@pytest.mark.slow
def test_cheap_values_may_be_recomputed_but_tables_of_sines_are_not():
    seed, _ = seed_of(ROTATED + SETS, answers={"saved": "costly"}, plain=True)
    backward = seed.partition("def backward(")[2].partition("\n\n\n")[0]
    assert len(re.findall(r"\bsaved_\w+", backward.splitlines()[1])) == 4  # x, h and the tables
    assert not re.search(r"\b(sin|cos)\(", backward)
    assert_as_exact(seed)

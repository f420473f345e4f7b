"""A head with its loss holds only a chunk of the logits, and a tied embedding adds into its gradient."""

import pytest

from tests.recipes.snippets import H100
from tests.synth.modules import task
from tests.training.steps import assert_as_exact, seed_of

SLOW = pytest.mark.slow
LABELS = "torch.randint(301, (2, 20)).masked_fill(torch.rand(2, 20) < 0.2, -100)"


def head(forward, init="", dtype="float32", labels=LABELS):
    init = f"self.head = nn.Linear(24, 301)\n{init}\nself.to(torch.{dtype})"
    return task(forward, f"torch.randn(2, 20, 24).to(torch.{dtype}), {labels}", init, "x, y")


TIED = head(
    """
    logits = self.head(x + self.table(y.abs() % 7)).float()
    return F.cross_entropy(logits[:, :-1].reshape(-1, 301), y[:, 1:].reshape(-1))
    """,
    "self.table = nn.Embedding(301, 24, padding_idx=3)\nself.table.weight = self.head.weight",
    "bfloat16",
)
AHEAD = {
    "weights and smoothing": head(
        "return F.cross_entropy(self.head(x).transpose(1, 2), y, self.counts, label_smoothing=0.1)",
        "self.register_buffer('counts', torch.rand(301))",
    ),
    "a soft cap, frozen": head(
        "z = 3 * (self.head(x).flatten(0, 1) / 3).tanh()\n"
        "return F.nll_loss(z.log_softmax(-1), y.flatten(), reduction='sum')",
        "self.head.requires_grad_(False)",
    ),
}
AGAIN = {
    "each token's": head(
        "z = self.head(x) / 0.7\nreturn z.log_softmax(-1).gather(-1, y[..., None]), z.logsumexp(-1).square().mean()",
        labels="torch.randint(301, (2, 20))",
    ),
    "fp16": head("return F.cross_entropy(self.head(x).flatten(0, 1).float(), y.flatten()) * 64", dtype="float16"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[SLOW] * (each != "each token's")) for each in AHEAD | AGAIN]
)
def test_the_gradients_are_as_exact(name):
    seed, applied = seed_of((AHEAD | AGAIN)[name], ["heads"], plain=True)
    assert applied == ("heads",) and ("works_ahead=True" in seed) == (name in AHEAD)
    assert_as_exact(seed)


@SLOW
def test_a_tied_head_in_bf16_keeps_its_logits_as_powers():
    seed, applied = seed_of(TIED, ["heads"], ["embeddings"], **H100)
    assert applied == ("heads", "embeddings") and "launch_head_as_powers" in seed
    assert_as_exact(seed)


@SLOW
def test_logits_that_lie_far_apart_are_brought_to_one_level():
    forward = "return F.cross_entropy((self.head(x).float() * 100).flatten(0, 1), y.flatten())"
    assert_as_exact(seed_of(head(forward, dtype="bfloat16"), ["heads"], plain=True, **H100)[0])

"""A head with its loss holds only a chunk of the logits, and a tied embedding adds into its gradient."""

import re

import pytest

from kopt.records.target import target_of
from tests.recipes.cross_compile import compiled_for
from tests.recipes.snippets import H100
from tests.synth.modules import task
from tests.training import steps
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


FAR_APART = head("return F.cross_entropy((self.head(x).float() * 100).flatten(0, 1), y.flatten())", dtype="bfloat16")


@SLOW
def test_logits_that_lie_far_apart_are_brought_to_one_level():
    assert_as_exact(seed_of(FAR_APART, ["heads"], plain=True, **H100)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [("24", "301", "20"), ("520", "9001", "1111")], ids=["few tiles", "many"])
def test_the_gpus_own_kernel_is_as_exact(sizes):
    source = re.sub(r"\b(24|301|20)\b", lambda found: sizes[("24", "301", "20").index(found[0])], FAR_APART)
    assert_as_exact(seed_of(source, ["heads"], device="cuda", plain=True)[0], device="cuda")


@SLOW
def test_the_kernel_with_specialised_warps_compiles_and_fits(monkeypatch):
    graphs, lift = [], steps._plain
    monkeypatch.setattr(steps, "_plain", lambda graph, program: graphs.append(graph) or lift(graph, program))
    seed_of(TIED, ["heads"], answers={"head warps": "specialised"}, plain=True, **H100)
    kernel, _ = compiled_for("sm_90", graphs[0])
    assert kernel.shared_bytes <= target_of("sm_90").shared_bytes and kernel.usage["STACK"] == 0
    assert kernel.instructions["SYNCS.EXCH.64"] == 2 * 4  # a barrier that is never used would lie in a tile

"""Heads and losses whose logits are never stored."""

import pytest
import torch

from tests.recipes.snippets import H100, Snippet, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import assert_agrees, load, seed_of
from tests.synth.modules import ranged

SLOW = pytest.mark.slow
INPUTS = "3 * randn(3, 11, 40).bfloat16(), randint(301, (3, 11))"
IGNORING = "3 * randn(3, 11, 40).bfloat16(), randint(301, (3, 11)).masked_fill(rand(3, 11) < 0.3, -100)"
HEAD = "nn.Linear(40, 301).bfloat16()"
WEIGHTS = "nn.Parameter(rand(301) + 0.5)"
LOGITS = "s = self.a(x).to(self.b.dtype)"


def head(forward, inputs=INPUTS):
    return Snippet(inputs, f"{LOGITS}; {forward}", f"{HEAD}; {WEIGHTS}")


CASES = {
    "log-probabilities": head("s.log_softmax(-1).gather(-1, y[..., None]).squeeze(-1)"),
    "every option of cross entropy": head(
        "s = 5 * (s / 5).tanh(); F.cross_entropy(s[:, :-1].transpose(1, 2), y[:, 1:], self.b, label_smoothing=0.2)",
        IGNORING,
    ),
}
MORE = {
    "shifted labels": head("F.cross_entropy(s[..., :-1, :].contiguous().view(-1, 301), y[:, 1:].flatten())", IGNORING),
    "no reduction": head(
        "F.cross_entropy(s.flatten(0, 1), y.flatten(), reduction='none', label_smoothing=0.1)", IGNORING
    ),
    "an ignored class": head("F.cross_entropy(s.permute(0, 2, 1), y % 3, ignore_index=1, reduction='sum')"),
    "nll_loss": head("F.nll_loss(F.log_softmax(s.view(33, -1), 1), y.view(-1), self.b)", IGNORING),
    "picked less log-sum-exp": head("s.take_along_dim(y.unsqueeze(2), 2)[..., 0] - s.logsumexp(2)"),
    "a z-loss": head("F.cross_entropy(s.flatten(0, 1), y.flatten()) + 0.1 * s.logsumexp(-1).square().mean()"),
    "indexing": head("-s.view(33, 301).softmax(-1).log()[torch.arange(33, device=x.device), y.flatten() - 301]"),
    "smoothing by hand": head("p = s.log_softmax(-1); 0.9 * p.gather(2, y[..., None])[..., 0] + 0.1 * p.mean(-1)"),
    "entropy": head("p = s - s.logsumexp(-1, True); -(p.exp() * p).sum(-1), (s.softmax(-1) * s).sum(-1)"),
    "softmax by hand": head("m = s.amax(-1, True); (s - m).exp().sum(-1).log() + m[..., 0]"),
    "several picks": head("s.softmax(-1).gather(-1, torch.stack([y, y // 2, 300 - y], -1))"),
    "a temperature for each row": head(
        "(s / z[:, None, None])[:, 2:].log_softmax(-1).gather(-1, y[:, 2:, None])", f"{INPUTS}, rand(3) + 0.5"
    ),
    "a padded vocabulary": head("s[..., :270].log_softmax(-1).gather(-1, y[..., None] % 270)"),
    "hidden classes": head(
        "s.masked_fill(torch.arange(301, device=x.device) < 280, -math.inf).logsumexp(-1)",
    ),
    "a weight with a column a class": Snippet(
        "randn(50, 37).half(), randint(515, (50,))",
        "F.cross_entropy((x @ self.a).to(self.b.dtype), y)",
        f"nn.Parameter(randn(37, 515).half()); {WEIGHTS}",
    ),
    "chunks of logits": head(
        "sum(F.cross_entropy(a.transpose(1, 2), b) for a, b in zip(s.chunk(2, 1), y.chunk(2, 1)))",
        INPUTS.replace("11", "13"),
    ),
    "a sequence at a time": head(
        "torch.stack([a.log_softmax(1).gather(1, b[:, None]) for a, b in zip(s / 2, y)])", INPUTS.replace("11", "17")
    ),
    "the rows that have labels": head("kept = y >= 0; F.cross_entropy(s[kept] / 2, y[kept])", IGNORING),
    "factors cast to fp32": head(
        "F.cross_entropy(x[0].to(s.dtype) @ self.a.weight.to(s.dtype).T, y[0])", INPUTS.replace("11", "17")
    ),
    "smooth targets": head(
        "p, hot = s.log_softmax(-1), F.one_hot(y, 301) * 0.8 + 0.001; "
        "(-(hot * p)).sum(), (p * torch.full_like(p, 0.01).scatter(2, y[..., None], 0.7)).sum(2)"
    ),
    "an einsum, filled classes and three indices": Snippet(
        INPUTS,
        "s = torch.einsum('vd,btd->btv', self.a.weight, x).to(self.b.dtype); s[..., 290:] = -9; "
        "s.log_softmax(-1)[torch.arange(3)[:, None], torch.arange(11), y], torch.special.entr(s.softmax(2)).sum(2)",
        f"{HEAD}; {WEIGHTS}",
    ),
    "similarities": Snippet(
        "randn(300, 24).half(), randn(300, 24).half()",
        "F.cross_entropy(x @ y.T / 0.7, torch.arange(300, device=x.device))",
    ),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(each, marks=SLOW) for each in MORE)])
def test_the_logits_are_never_stored(name):
    snippet = (CASES | MORE)[name]
    assert not {"linear", "matmul"} & set(leftovers(rewritten(snippet, "heads", **H100)))
    assert_accurate(seed_for(snippet, "heads", **H100), floor=1e-5, calls=1)


@SLOW
def test_the_best_class_and_its_probability():
    snippet = Snippet("randn(40, 24)", "s = self.a(x); *s.softmax(-1).max(-1), s.argmax(1)", "nn.Linear(24, 700)")
    assert_accurate(seed_for(snippet, "heads"))


@pytest.mark.parametrize(
    "forward",
    [
        "s, F.cross_entropy(s.flatten(0, 1), y.flatten())",
        "s.log_softmax(1).gather(-1, y[..., None])",
        "s.transpose(0, 1).log_softmax(-1).gather(-1, y.T[..., None])",
        "F.cross_entropy(s.flatten(0, 1), s.flatten(0, 1).softmax(-1))",
        "(2 * s.log_softmax(-1)).logsumexp(-1)",
        "s.log_softmax(-1).gather(-1, y[:2, :, None])",
    ],
)
def test_other_uses_of_the_logits_are_left_alone(forward):
    assert not rewritten(head(forward), "heads", **H100).launches()


@pytest.mark.parametrize("token", [-1, 301])
def test_a_token_out_of_range_raises(token):
    task = load(seed_for(CASES["log-probabilities"], "heads", **H100))
    x, tokens = task.get_inputs()
    tokens[1, 4] = token
    with torch.no_grad(), pytest.raises(IndexError):
        task.ModelNew()(x, tokens)


@SLOW
def test_the_batch_and_the_length_may_be_free():
    source = ranged(
        "return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), y[:, 1:].flatten(), label_smoothing=0.1)",
        [(2, 3), (5, 40), (3, 17)],
        inputs="torch.randn(*shape, 24), torch.randint(300, shape)",
        init="self.head = nn.Linear(24, 300)",
        signature="x, y",
    )
    seed, applied = seed_of(source, ["heads"])
    assert applied == ("heads",)
    assert_agrees(seed)

"""One small language model's seed, in the hands of what training loops use."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kopt
from tests.synth.helpers import assert_close
from tests.synth.modules import task
from tests.training.steps import pair_of, seed_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*original code")]

MODEL = task(
    """
    x = self.table(tokens)
    x = x + self.drop(self.down(F.silu(self.gate(h := self.norm(x))) * self.up(h)))
    return F.cross_entropy(F.linear(x, self.table.weight).flatten(0, 1) / 4, labels.flatten())
    """,
    "torch.randint(260, (2, 12)), torch.randint(260, (2, 12))",
    """
    self.table, self.norm, self.drop = nn.Embedding(260, 16), nn.RMSNorm(16), nn.Dropout(0.1)
    self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
    """,
    "tokens, labels",
)


@pytest.fixture(scope="module")
def seed():
    return seed_of(MODEL, ["heads"], ["embeddings"], plain=True)[0]


@pytest.fixture(scope="module")
def built(seed):
    return pair_of(seed)[1:]


@pytest.fixture
def pair(built):
    with torch.enable_grad():
        yield copy.deepcopy(built)


def batch(number):
    tokens = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(number))
    return tokens, tokens * 7 % 260


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def assert_alike(pair, work, fast_calls, reasons=None):
    """Both get the same random numbers, so the same masks."""
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append((work(model), gradients(model)))
    assert_close(results[1], results[0], 1e-4)
    assert (kopt.stats(pair[1]).fast_calls, kopt.stats(pair[1]).reasons) == (fast_calls, reasons or {})
    return results[1][0]


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_adamw_follows_the_originals_loss(pair, kind):
    def train(model):
        optimiser, losses = torch.optim.AdamW(model.parameters(), 0.02, **{kind: True}), []
        for number in range(40):
            optimiser.zero_grad()
            losses.append(model(*batch(number)))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
        return torch.stack(losses).detach()

    losses = assert_alike(pair, train, 40)
    assert losses[-1] < losses[0] / 2


def test_gradients_accumulate_over_steps_that_overlap(pair):
    def accumulate(model):
        first, second = model(*batch(0)), model(*batch(1))
        (second / 3).backward()
        first.backward(retain_graph=True)
        (2 * first + model(*batch(2))).backward()

    assert_alike(pair, accumulate, 3)


def test_weights_may_be_frozen_later(pair):
    for model in pair:
        model.up.requires_grad_(False)
    assert_alike(pair, lambda model: model(*batch(0)).backward(), 1)
    assert pair[1].up.weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_same_mask(pair, reentrant):
    def step(model):
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda scale: scale * model(*batch(0)), scale, use_reentrant=reentrant).backward()

    assert_alike(pair, step, 1 + (not reentrant), {"baseline": 1} if reentrant else {})


def test_autocast_that_was_not_verified_gets_the_original(pair):
    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(*batch(0))
        loss.backward()

    assert_alike(pair, step, 0, {"autocast": 1})


def test_a_second_derivative_is_refused(pair):
    fast = pair[1]
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(fast(*batch(0)), fast.up.weight, create_graph=True)


def test_an_update_between_the_two_passes_is_noticed(pair):
    loss = pair[1](*batch(0))
    pair[1].up.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


RANK = """
import sys, torch, kopt, kopt.hw.cpu
kopt.hw.cpu.activate()
from seed import Model, ModelNew

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
weights = []
for kind in (Model, ModelNew):
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(kind())
    optimiser = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        with model.no_sync():
            model(*torch.randint(260, (2, 2, 12))).backward()
        model(*torch.randint(260, (2, 2, 12))).backward()
        optimiser.step()
        optimiser.zero_grad()
    weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
torch.testing.assert_close(*weights)
print(kopt.stats(model.module).fast_calls, weights[1].sum().item())
torch.distributed.destroy_process_group()
"""


def test_two_processes_train_together(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "seed.py").write_text(seed)
    (tmp_path / "rank.py").write_text(RANK)
    commands = ([sys.executable, tmp_path / "rank.py", rank, tmp_path / "store"] for rank in "01")
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        first, second = (each.communicate(timeout=300)[0] for each in ranks)
    finally:
        for each in ranks:
            each.kill()
    assert first == second and first.startswith("6 ")

"""A call that is like the last skips most of Dynamo's guards, and still follows every change."""

import gc
import weakref

import pytest
import torch
from torch import nn

import kopt
from kopt.api.saved import apply_bundles
from kopt.backend import shortcuts
from kopt.backend.hooks import hook_of
from kopt.backend.memory import is_readable
from tests.backend.quick import bundles_for

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")


class Slot:
    def __init__(self):
        self.values, self.gain = torch.zeros(1, 5, 8), 0.5


class Cache:
    def __init__(self):
        self.slots = [Slot(), Slot()]


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, cache, *, is_negative=False):
        for slot in cache.slots:
            x = slot.values.mul_(slot.gain).add_(self.linear(x)).mean(1).tanh()
        return -x if is_negative or hasattr(self, "sign") else x


@pytest.fixture(scope="module")
def model():
    with torch.no_grad():
        return apply_bundles(Stepper(), bundles_for(Stepper(), lambda m: m(torch.randn(1, 8), Cache())))


@pytest.fixture(autouse=True)
def at_any_cost(monkeypatch):
    for name in "_WATCH_COST", "_REPEAT_COST":
        monkeypatch.setattr(shortcuts, name, 0)


def repeats(model):
    return hook_of(model).handler.tracer._shortcuts[0]._repeat is not None


def step(model, ours, theirs, **options):
    x = torch.randn(1, 8)
    torch.testing.assert_close(model(x, ours, **options), Stepper.forward(model, x, theirs, **options))
    torch.testing.assert_close(*([slot.values for slot in cache.slots] for cache in (ours, theirs)))


CHANGES = {
    "a new tensor": lambda cache: setattr(cache.slots[1], "values", torch.ones(1, 5, 8)),
    "new memory": lambda cache: cache.slots[0].values.set_(torch.ones(1, 5, 8)),
    "another size": lambda cache: [slot.values.set_(torch.ones(1, 9, 8)) for slot in cache.slots],
    "another order": lambda cache: cache.slots.reverse(),
    "a number": lambda cache: setattr(cache.slots[0], "gain", 0.25),
    "a shorter list": lambda cache: cache.slots.pop(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_cache_is_followed(model, name):
    caches, before = (Cache(), Cache()), kopt.stats(model).fast_calls
    for _ in range(6):
        step(model, *caches)
    assert is_readable() and repeats(model) and kopt.stats(model).fast_calls == before + 6
    for cache in caches:
        CHANGES[name](cache)
    for _ in range(4):
        step(model, *caches)


def test_a_new_attribute_and_another_flag_are_followed_and_a_dropped_cache_freed(model):
    caches = Cache(), Cache()
    for _ in range(4):
        step(model, *caches)
    model.register_buffer("sign", torch.ones(1))
    step(model, *caches)
    del model.sign
    for is_negative in [False] * 6 + [True] + [False] * 3:
        step(model, *caches, is_negative=is_negative)
    assert repeats(model)
    values = weakref.ref(caches[0].slots[0].values)
    del caches
    gc.collect()
    assert values() is None


def test_what_follows_a_graph_break_is_served_in_every_call():
    class Broken(nn.Module):
        def forward(self, x):
            x = x.sin().cos()
            torch._dynamo.graph_break()
            return x.exp().neg()

    bundles, x = bundles_for(Broken(), lambda m: m(torch.ones(4))), torch.randn(4)
    model = apply_bundles(Broken(), bundles)
    torch.testing.assert_close([model(x) for _ in range(3)], [Broken()(x)] * 3)
    assert kopt.stats(model) == kopt.Stats(3, 0, {})


def moved(weight):
    """As offloading does."""
    values, taken = weight.clone(), []
    weight.untyped_storage().resize_(0)
    taken += [torch.empty_like(values) for _ in range(8)]
    weight.untyped_storage().resize_(values.nbytes)
    weight.copy_(-values)


WEIGHT_CHANGES = {
    "other memory": lambda weight: setattr(weight, "data", torch.randn(8, 8)),
    "other memory in its storage": moved,
    "other strides": lambda weight: weight.t_(),
    "the first strides": lambda weight: weight.t_(),
}


def test_a_weight_that_stays_the_same_object_is_followed(model):
    caches = Cache(), Cache()
    for change in WEIGHT_CHANGES.values():
        for _ in range(5):
            step(model, *caches)
        assert repeats(model)
        with torch.no_grad():
            change(model.linear.weight)
        step(model, *caches)


def test_a_repeated_call_whose_argument_overlaps_the_cache_runs_the_original(model):
    cache, twin = Cache(), Cache()
    for _ in range(5):
        step(model, cache, twin)
    assert repeats(model)
    x, same = (each.slots[0].values[0, :1].detach() for each in (cache, twin))
    torch.testing.assert_close(model(x, cache), Stepper.forward(model, same, twin))
    assert kopt.stats(model).reasons["overlap"] == 1


class Adding(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gains = nn.Linear(8, 8), [2.0]

    def forward(self, x, total):
        return total.add_(self.linear(x).tanh() * self.gains[0]).sum()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_work_that_began_before_a_change_was_seen_writes_nothing(device):
    model = Adding().to(device)
    x, ours, theirs = (torch.ones(2, 8, device=device) for _ in range(3))
    with torch.no_grad():
        model = apply_bundles(model, bundles_for(model, lambda m: m(x, ours.clone())))
        for gain in [2.0] * 6 + [3.0] * 2:
            if gain != model.gains[0]:
                assert repeats(model)
                model.gains[0] = gain
            torch.testing.assert_close((model(x, ours), ours), (Adding.forward(model, x, theirs), theirs))
    assert (kopt.stats(model).fast_calls, kopt.stats(model).fallback_calls) == (6, 2)


def test_other_code_or_defaults_in_a_function_are_followed():
    def scaled(x, factor=2.0):
        return x.sin() * factor

    class Calling(nn.Module):
        def forward(self, x):
            return scaled(x)

    model, x = apply_bundles(Calling(), bundles_for(Calling(), lambda m: m(torch.ones(4)))), torch.randn(4)
    for name, value in ("__defaults__", (3.0,)), ("__code__", (lambda x, factor: x.cos() + factor).__code__):
        for _ in range(4):
            model(x)
        setattr(scaled, name, value)
        torch.testing.assert_close(model(x), scaled(x))

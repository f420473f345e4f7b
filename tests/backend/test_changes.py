"""Whatever is changed after the search, a model with saved kernels gives what the original gives now."""

import copy
import random

import pytest
import torch

import kopt
from kopt.api.saved import apply_bundles
from kopt.backend import shortcuts
from tests.backend.quick import bundles_for
from tests.runtime.changing import SETTINGS, TASK, UPDATES
from tests.synth.helpers import load

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")


@pytest.fixture(autouse=True)
def with_shortcuts_at_any_cost(monkeypatch):
    for name in "_WATCH_COST", "_RENEWAL_COST", "_REPEAT_COST":
        monkeypatch.setattr(shortcuts, name, 0)


@pytest.fixture(scope="module")
def file():
    file = load(TASK)
    with torch.no_grad():
        file.BUNDLES = bundles_for(file.Model(), lambda model: model(torch.randn(4, 8)))
    return file


def is_fast(file, model):
    """It must be right either way."""
    before = kopt.stats(model).fast_calls
    for x in torch.randn(4, 4, 8):  # after the last, the next call would take the shortest way
        statistics = copy.deepcopy(model.batch_norm.state_dict())
        wanted = file.Model.forward(model, x)
        if model.batch_norm.training:
            model.batch_norm.load_state_dict(statistics)
        torch.testing.assert_close(model(x.clone()), wanted, atol=1e-4, rtol=1e-4)
    return kopt.stats(model).fast_calls > before


@pytest.fixture(scope="module")
def model(file):
    return apply_bundles(file.Model(), file.BUNDLES)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_is_followed(file, model, name):
    assert is_fast(file, model)
    undo = SETTINGS[name](file, model)
    try:
        is_fast(file, model)
    finally:
        undo()
    assert is_fast(file, model)


def test_kernels_follow_every_update_of_the_weights(file):
    model = apply_bundles(file.Model(), file.BUNDLES)
    for name, update in UPDATES.items():
        update(model)
        assert is_fast(file, model), (name, kopt.stats(model))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_sequence_of_changes_gives_the_originals_results(file, model, seed):
    rng, undoing = random.Random(seed), []
    try:
        for _ in range(12):
            choice = rng.random()
            if choice < 0.3 and len(undoing) < 2:
                name = rng.choice([name for name in SETTINGS if name not in dict(undoing)])
                undoing.append((name, SETTINGS[name](file, model)))
            elif choice < 0.6 and undoing:
                undoing.pop()[1]()
            elif not {"a parametrization", "a layer's mode"} & dict(undoing).keys():
                rng.choice(list(UPDATES.values()))(model)
            assert is_fast(file, model) or undoing
    finally:
        for _, undo in reversed(undoing):
            undo()

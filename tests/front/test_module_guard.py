"""The exported module takes the fast path for what was verified, and the original for everything else."""

import copy
import pickle
import warnings

import pytest
import torch

import kopt
from kopt.records import TensorSpec
from tests.front.exports import MATRIX, export

ORIGINAL = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, scale=2.0, p=0.0):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.drop = nn.Dropout(p)
        self.scale = scale

    def forward(self, x, shift=0):
        return self.drop(self.norm(self.linear(x))) * self.scale + shift

def get_init_inputs():
    return [8]
"""

# It bakes in the scale, lacks `drop` and `scale`, holds on to its parameters, and names its argument otherwise.
WINNER = """
import torch
from torch import nn

CALLS = []

class ModelNew(nn.Module):
    def __init__(self, width, scale=2.0, p=0.0):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width)
        self.held = [self.linear.weight, self.linear.bias]

    def forward(self, rows):
        CALLS.append(1)
        return (self.norm(rows @ self.held[0].T + self.held[1]) * 2.0).detach()
"""


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return export(tmp_path_factory.mktemp("guard"), ORIGINAL, WINNER)


def pair(file, *args, **kwargs):
    new, old = file.ModelNew(*args, **kwargs), file.Model(*args, **kwargs)
    new.load_state_dict(old.state_dict())
    return new, old


def took_fast_path(file, new, old, *args, **kwargs):
    """Also checks that the result and the state match the original's, and that only a slow call warns."""
    before = len(file.CALLS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.manual_seed(1)
        result = new(*args, **kwargs)
    torch.manual_seed(1)
    torch.testing.assert_close(result, old(*args, **kwargs))
    torch.testing.assert_close(new.state_dict(), old.state_dict())
    fast = len(file.CALLS) > before
    assert not (fast and caught)
    return fast


def test_the_verified_call_is_fast_however_it_is_spelled(file):
    new, old = pair(file, width=8)
    x = torch.randn(4, 8)
    assert list(new.state_dict()) == list(old.state_dict())
    for _ in range(2):
        assert took_fast_path(file, new, old, x)
        assert took_fast_path(file, new, old, x=x)
        assert took_fast_path(file, new, old, x, 0)
        assert took_fast_path(file, new.eval(), old.eval(), x, shift=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: (torch.randn(5, 8),),
        lambda: (torch.randn(8, 4).T,),
        lambda: (torch.randn(33)[1:].view(4, 8),),
        lambda: (torch.randn(4, 8), 3),
        lambda: (torch.randn(4, 8), torch.ones(8)),
    ],
)
def test_other_calls_run_the_original_on_the_same_state(file, call):
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    assert not took_fast_path(file, new, old, *call())
    assert took_fast_path(file, new, old, torch.randn(4, 8))


def test_it_warns_once_and_says_what_to_pass(file):
    new = file.ModelNew(8)
    with pytest.warns(UserWarning, match=r"args\[0\] is float32\[5, 8\].*not float32\[4, 8\]") as caught:
        new(torch.randn(5, 8))
        new(torch.randn(6, 8))
    assert len(caught) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "scale", 3.0),
        lambda m: setattr(m.drop, "p", 0.5),
        lambda m: setattr(m.norm, "momentum", 0.5),
        lambda m: setattr(m, "drop", torch.nn.Tanh()),
        lambda m: m.norm.eval(),
        lambda m: m.linear.register_forward_hook(lambda module, args, result: result.abs()),
    ],
)
def test_a_changed_module_runs_the_original(file, change):
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    change(new)
    change(old)
    assert not took_fast_path(file, new, old, torch.randn(4, 8))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
        lambda m: setattr(m.linear, "weight", torch.nn.Parameter(torch.eye(8))),
        lambda m: setattr(m.linear.weight, "data", torch.eye(8)),
        lambda m: m.linear.weight.abs_(),
        lambda m: m.double().float(),
    ],
)
def test_the_fast_path_follows_the_weights(file, change):
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    change(new)
    change(old)
    assert took_fast_path(file, new, old, torch.randn(4, 8))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_has_weights_of_its_own(file, duplicate):
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    new_copy, old_copy = duplicate(new), duplicate(old)
    new_copy.linear.weight.abs_()
    old_copy.linear.weight.abs_()
    assert took_fast_path(file, new_copy, old_copy, torch.randn(4, 8))
    assert took_fast_path(file, new, old, torch.randn(4, 8))


def test_other_types_and_constructor_arguments_run_the_original(file):
    new, old = pair(file, 8)
    assert not took_fast_path(file, new.double(), old.double(), torch.randn(4, 8).double())
    assert not took_fast_path(file, *pair(file, 8, scale=5.0), torch.randn(4, 8))


@pytest.mark.filterwarnings("ignore")
def test_autocast_and_tracing_run_the_original(file):
    new, old = (module.eval() for module in pair(file, 8))
    x = torch.randn(4, 8)
    assert took_fast_path(file, new, old, x)
    with torch.autocast("cpu"):
        assert not took_fast_path(file, new, old, x)
    torch.jit.trace(new, x, check_trace=False)
    assert kopt.stats(new) == kopt.Stats(1, 2, {"autocast": 1, "tracing": 1})


def test_the_output_is_contiguous_where_the_original_is(tmp_path):
    output = TensorSpec("output", "float32", (4, 8), (8, 1))
    file = export(tmp_path, ORIGINAL, WINNER.replace(".detach()", ".T.contiguous().T"), outputs=(output,))
    assert file.ModelNew(8)(torch.randn(4, 8)).is_contiguous()
    assert file.CALLS


def test_gradients_are_never_cut(file):
    new, old = pair(file, 8)
    x = torch.randn(4, 8)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="no_grad"):
            new(x).pow(3).sum().backward()
        old(x).pow(3).sum().backward()
        torch.testing.assert_close(new.linear.weight.grad, old.linear.weight.grad)
        new.requires_grad_(False)
        assert took_fast_path(file, new, old, x)
        assert new(x.requires_grad_()).requires_grad


def test_it_works_in_inference_mode_and_after_it(file):
    new, old = pair(file, 8)
    with torch.inference_mode():
        assert took_fast_path(file, new, old, torch.randn(4, 8))
    assert took_fast_path(file, new, old, torch.randn(4, 8))


def test_a_mode_that_was_not_verified_runs_the_original(tmp_path):
    file = export(tmp_path, ORIGINAL, WINNER, modes=("train",))
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    assert not took_fast_path(file, new.eval(), old.eval(), torch.randn(4, 8))
    assert took_fast_path(file, new.train(), old.train(), torch.randn(4, 8))


def test_active_dropout_runs_the_original(tmp_path):
    file = export(tmp_path, ORIGINAL.replace("[8]", "[8, 2.0, 0.5]"), WINNER, dropout="modules")
    new, old = pair(file, 8, 2.0, 0.5)
    assert not took_fast_path(file, new, old, torch.randn(4, 8))
    assert took_fast_path(file, new.eval(), old.eval(), torch.randn(4, 8))
    new.drop.p = old.drop.p = 0
    assert took_fast_path(file, new.train(), old.train(), torch.randn(4, 8))


def test_active_functional_dropout_runs_the_original(tmp_path, monkeypatch):
    original = ORIGINAL.replace("* self.scale", "* self.scale * nn.functional.dropout(x * 0 + 1, 0.5, self.training)")
    file = export(tmp_path, original, WINNER, dropout="functional")
    new, old = pair(file, 8)
    x = torch.randn(4, 8)
    assert [took_fast_path(file, new, old, x) for _ in range(2)] == [False, False]
    assert [took_fast_path(file, new.eval(), old.eval(), x) for _ in range(2)] == [False, True]
    with monkeypatch.context() as judge:
        judge.setattr(torch.nn.functional, "dropout", lambda x, *args: x)
        assert took_fast_path(file, new.train(), old.train(), x)
    assert not took_fast_path(file, new, old, x)


STATEFUL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.randn(8)
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        self.hidden = (self.hidden + x.mean(0)).tanh()
        return self.hidden * self.steps
"""


def test_state_in_plain_attributes_passes_between_the_paths(tmp_path):
    winner = STATEFUL + (
        "CALLS = []\nclass ModelNew(Model):\n"
        "    def forward(self, x):\n        CALLS.append(1)\n        return super().forward(x)\n"
    )
    file = export(tmp_path, STATEFUL, winner)
    assert file.TEXT.count("class Model(") == 1
    new, old = file.ModelNew(), file.Model()
    new.hidden = old.hidden.clone()
    for rows in (4, 4, 5, 5, 4, 4):
        assert took_fast_path(file, new, old, torch.randn(rows, 8)) == (rows == 4)
    new.hidden, old.hidden = torch.zeros(8), torch.zeros(8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    torch.testing.assert_close(new.hidden, old.hidden)


@pytest.mark.parametrize(
    "setup",
    [
        "self.linear.weight.data = self.linear.weight.data.T.contiguous().T",
        "self.register_load_state_dict_post_hook(lambda m, keys: m.held.__setitem__(0, m.linear.weight.clone()))",
    ],
)
def test_weights_that_the_winner_repacks_follow_an_update_in_place(tmp_path, setup):
    file = export(tmp_path, ORIGINAL, WINNER.replace("self.linear.bias]\n", f"self.linear.bias]\n        {setup}\n"))
    new, old = pair(file, 8)
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    new.linear.weight.abs_()
    old.linear.weight.abs_()
    assert took_fast_path(file, new, old, torch.randn(4, 8))
    assert new.linear.weight.is_contiguous()


def test_nested_and_keyword_inputs(tmp_path):
    original = """
    import torch
    class Model(torch.nn.Module):
        def forward(self, x, mask=None, pair=None, **options):
            return x * pair[0] + pair[1] + options.get("bias", 0)
    """
    winner = """
    import torch
    CALLS = []
    class ModelNew(torch.nn.Module):
        def forward(self, x, mask, pair, bias):
            CALLS.append(1)
            return x * pair[0] + 2 + 1
    """
    inputs = (
        MATRIX,
        TensorSpec("kwargs['mask']", value="None"),
        TensorSpec("kwargs['pair'][0]", "float32", (1, 8), (8, 1)),
        TensorSpec("kwargs['pair'][1]", value="2"),
        TensorSpec("kwargs['bias']", value="1"),
    )
    file = export(tmp_path, original, winner, inputs=inputs)
    new, old = pair(file)
    x, row = torch.randn(4, 8), torch.randn(8, 1).T
    assert took_fast_path(file, new, old, x, bias=1, pair=(row, 2))
    assert took_fast_path(file, new, old, x, None, [row, 2], bias=1)
    assert not took_fast_path(file, new, old, x, bias=1, pair=(row, 3))
    assert not took_fast_path(file, new, old, x, pair=(row, 2))


@pytest.mark.slow
def test_a_compiled_baseline_under_autocast_follows_weights_and_hooks(tmp_path):
    output = TensorSpec("output", "float32", (4, 8), (8, 1))
    file = export(tmp_path, ORIGINAL, None, outputs=(output,), task={"precision": "bf16"}, mode="eval")
    new, old = (module.eval() for module in pair(file, 8))
    x = torch.randn(4, 8)
    for change in (
        lambda m: None,
        lambda m: m.linear.weight.data.neg_(),
        lambda m: m.linear.register_forward_hook(lambda module, args, result: result.abs()),
    ):
        change(new), change(old)
        with warnings.catch_warnings(action="ignore"):
            torch.testing.assert_close(new(x), old(x), atol=0.05, rtol=0.05)
    assert kopt.stats(new) == kopt.Stats(2, 1, {"settings": 1})

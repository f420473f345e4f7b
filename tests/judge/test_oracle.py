import pytest
import torch

from kopt.judge.reference import compare, oracle, runs
from kopt.judge.reference.compare import Floors, Tally
from kopt.judge.task.values import Inputs
from kopt.judge.task.variation import perturbation
from kopt.records import Task

FLOORS = Floors(compare.MODULE_FLOORS)


class Loaded:
    task, device = Task("task", "task.py", ""), torch.device("cpu")

    def __init__(self, forward):
        self.reference = type("Model", (torch.nn.Module,), {"forward": staticmethod(forward)})


def answer_and_error(forward, x):
    judge = oracle.Oracle(Loaded(forward))
    case = judge.case("", lambda: Inputs.of(((x,), {})), judge.weights)
    [expected] = case.results()
    return expected.answer.view(expected.spec.shape), expected.own_error


@pytest.mark.parametrize(
    "forward",
    [lambda x: x.softmax(1), lambda x: x.cumsum(0), lambda x: x.flip(0).cumsum(0).flip(0), lambda x: x - x.mean(0)],
    ids=["rows", "scan", "reversed scan", "batch statistics"],
)
def test_a_large_task_is_split_only_where_its_rows_are_independent(monkeypatch, forward):
    monkeypatch.setattr(oracle, "LARGE_BYTES", 0)
    x = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
    answer, error = answer_and_error(forward, x)
    torch.testing.assert_close(answer, forward(x.double()), rtol=1e-6, atol=1e-7)
    assert 0 < error < 1e-6


def test_a_cast_in_the_reference_does_not_narrow_the_answer():
    x = torch.randn(64, 40, generator=torch.Generator().manual_seed(0))
    answer, error = answer_and_error(lambda x: x.half().exp().float(), x)
    torch.testing.assert_close(answer, x.double().exp(), rtol=1e-12, atol=0)
    assert 1e-4 < error < 1e-2


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_errors_are_relative_at_any_scale_and_in_any_chunks(monkeypatch, scale):
    monkeypatch.setattr(compare, "_CHUNK", {"cpu": 100})
    monkeypatch.setattr(compare, "_KEEP_FLOAT64_BELOW", 0)
    right = torch.randn(1234, generator=torch.Generator().manual_seed(0)) * scale
    expected = compare.expect("output", right, right.double(), FLOORS)
    assert Tally.of(expected, right * (1 + 2e-6)).failure() is None
    assert Tally.of(expected, right * 1.001).error == pytest.approx(1e-3, rel=0.01)


def test_a_buffer_of_rounding_noise_admits_other_noise_but_no_real_value():
    loaded = Loaded(None)
    loaded.reference = lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(64), torch.nn.BatchNorm1d(64))
    x = torch.randn(100, 64, generator=torch.Generator().manual_seed(0)) + 1
    judge = oracle.Oracle(loaded)
    with torch.no_grad():
        case = judge.case("", lambda: Inputs.of(((x,), {})), judge.weights)
        own = judge.run(case.inputs(), judge.weights).state
    real, noise = (case.expected["state", f"{layer}.running_mean"] for layer in (0, 1))
    assert Tally.of(noise, -20 * own["1.running_mean"]).failure() is None
    assert Tally.of(noise, own["1.running_mean"] + 1e-5).failure() is not None
    assert real.tolerance == 1e-5


def stack():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(9, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 9), torch.nn.BatchNorm1d(9)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).bfloat16()


@torch.no_grad()
def test_large_weights_are_widened_one_at_a_time_to_the_same_answer(monkeypatch):
    loaded, inputs = Loaded(None), Inputs.of(((torch.arange(40) % 9,), {}))
    loaded.reference = stack
    answers, types = [], set()
    for limit, memory in ((2**20, 0), (0, 1)):
        monkeypatch.setattr(runs, "_WIDEN_AT_ONCE_BELOW", limit)
        judge = oracle.Oracle(loaded, memory)
        types.clear()
        judge.model[2].register_forward_hook(lambda layer, _, out: types.add((layer.weight.dtype, out.dtype)))
        weights = judge.weights.changed(perturbation(list(judge.weights), set(), 1, boldly=True))
        assert weights["0.weight"].equal(weights["2.weight"]) and not weights["0.weight"].equal(
            judge.weights["0.weight"]
        )
        answers.append({key: each.answer for key, each in judge.case("", lambda: inputs, weights).expected.items()})
    assert judge.is_heavy and types == {(torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float64)}
    torch.testing.assert_close(*answers, rtol=1e-12, atol=0)


@torch.no_grad()
def test_either_side_of_a_routers_near_tie_is_right_and_the_tolerance_stays_tight():
    torch.manual_seed(0)
    x, gate, experts = torch.randn(2000, 32).bfloat16(), torch.randn(32, 16).bfloat16(), torch.randn(16, 8).bfloat16()

    def mixture(x, exact=torch.bfloat16, count=2):
        return experts[(x.to(exact) @ gate.to(exact)).topk(count).indices].sum(1)

    judge = oracle.Oracle(Loaded(mixture))
    [plain] = judge.case("", lambda: Inputs.of(((x,), {})), judge.weights).results()
    judge.makes_choices = True
    [tied] = judge.case("", lambda: Inputs.of(((x,), {})), judge.weights).results()
    assert tied.tolerance < plain.tolerance / 3
    assert Tally.of(tied, mixture(x, torch.float16)).failure() is None
    assert Tally.of(plain, 1.15 * mixture(x)).failure() is None is not Tally.of(tied, 1.15 * mixture(x)).failure()

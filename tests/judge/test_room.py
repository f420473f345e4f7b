"""A step that is short of memory gets the same answers as one that has plenty."""

import pytest
import torch
from torch.nn import functional

from kopt.judge.reference import compare, oracle, pieces, saving
from kopt.judge.reference.footprint import footprint
from kopt.judge.task.memory import allocated_by
from kopt.judge.task.step import SECOND_CALL, Step
from kopt.judge.task.values import Inputs, result_leaves
from kopt.records import Task
from tests.judge.bench import python
from tests.training.steps import loaded_task

CPU = torch.device("cpu")
LAYERS = python("""
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(600, 128), nn.Linear(128, 600)
            self.head.weight = self.table.weight
            self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(12)), nn.BatchNorm1d(128), nn.ReLU())
            self.bfloat16()

        def forward(self, tokens, x):
            if tokens.min() < 0:
                raise ValueError
            return nn.functional.cross_entropy(self.head(self.layers(x + self.table(tokens))).float(), tokens.flip(0))

    def get_inputs():
        return [torch.randint(600, (8,)), torch.randn(8, 128).bfloat16()]
""")


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


LABELS = torch.tensor([1, -100, 4, 0, 2, 2, -100])
CALLS = {
    "ignored rows": ("cross_entropy", [random(7, 5), LABELS], {}),
    "weights": ("cross_entropy", [random(7, 5), LABELS, random(5).detach().abs()], {"label_smoothing": 0.1}),
    "each token's": ("cross_entropy", [random(3, 5, 7), LABELS.expand(3, 7)], {"reduction": "none"}),
    "probabilities": ("cross_entropy", [random(7, 5), random(7, 5)], {}),
    "groups of heads": (
        "scaled_dot_product_attention",
        [random(3, 4, 5, 8), random(3, 2, 5, 8), random(3, 2, 5, 6)],
        {"is_causal": True, "enable_gqa": True},
    ),
    "a shared bias": ("scaled_dot_product_attention", [*[random(2, 3, 5, 8)] * 3, random(3, 5, 5)], {"scale": 0.3}),
}


@pytest.mark.parametrize("call", CALLS)
@torch.enable_grad()
def test_pieces_give_the_whole_result_and_its_gradients(monkeypatch, call):
    name, args, kwargs = CALLS[call]
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 12)
    cuts, cut = [], pieces._cut
    monkeypatch.setattr(pieces, "_cut", lambda tensors, counts: cuts.append(max(counts)) or cut(tensors, counts))

    def step():
        result = getattr(functional, name)(*args, **kwargs)
        return result, torch.autograd.grad(result.sin().sum(), [each for each in args if each.requires_grad])

    whole = step()
    with pieces.in_pieces():
        torch.testing.assert_close(step(), whole, rtol=1e-12, atol=1e-12)
    assert min(cuts) > 1


def overlapping(judge):
    args, kwargs = judge.draw(1).arguments()
    return Inputs.of((args, kwargs | {SECOND_CALL: judge.draw(2).arguments()}))


def test_groups_of_weights_and_steps_in_turn_give_the_same_answers():
    with loaded_task(LAYERS) as loaded:
        roomy, short = oracle.Oracle(loaded), oracle.Oracle(loaded, 2**23)
        assert short.room.is_short and len(short.room.groups()) > 1
        inputs, exact = overlapping(roomy), loaded.reference().double()
        exact.head.register_forward_hook(lambda *given: setattr(given[2], "float", given[2].double))
        args, kwargs = inputs.holding([t.double() if t.is_floating_point() else t for t in inputs.tensors]).arguments()
        wanted = {path: each.flatten() for path, each in result_leaves(Step(exact, exact)(*args, **kwargs))}
        for judge in (roomy, short):
            expected = judge.case("", lambda: inputs, judge.weights).expected
            assert not any(each.answer.requires_grad for each in expected.values())  # it would hold the wide weights
            found = {path: each.answer for (kind, path), each in expected.items() if kind == "output"}
            torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-11)


def test_a_step_that_is_short_of_room_holds_no_wide_copy_of_its_weights():
    with loaded_task(LAYERS) as loaded:
        judge = oracle.Oracle(loaded, 2**23)
        inputs = judge.draw(1)
        case, own = judge.case("", lambda: inputs, judge.weights), judge.run(inputs, judge.weights)
        peak = allocated_by(lambda: judge._call_wide(inputs, own, case, None, ["layers.0.weight"]), CPU).peak
    assert peak < 4 * judge.weights.size


def test_the_estimate_sees_past_a_branch_on_values_to_the_logits():
    with loaded_task(LAYERS):
        source = LAYERS.replace("(8,)", "(10**6,)").replace("(8, 128)", "(10**6, 128)")
        need = footprint(Task("task", "task.py", source.replace("600", "6000"), backward=True), 2**40)
    assert need.preparing > 2 * 8 * 6000 * 10**6


@pytest.mark.gpu
def test_what_waits_on_the_host_gives_the_same_answers(monkeypatch):
    monkeypatch.setattr(saving, "_WORTH_MOVING_BYTES", 0)
    monkeypatch.setattr(compare, "_KEEP_FLOAT64_BELOW", 1000)
    with loaded_task(LAYERS, "cuda") as loaded:
        roomy, short = oracle.Oracle(loaded), oracle.Oracle(loaded, 2**21)
        inputs = overlapping(roomy)
        at_hand, parked = (each.case("", lambda: inputs, each.weights).expected for each in (roomy, short))
        own = roomy.run(inputs, roomy.weights).tensors()
    assert parked["output", "grad(table.weight)"].answer.is_cpu
    for key, expected in at_hand.items():
        torch.testing.assert_close(parked[key].answer.cuda(), expected.answer, rtol=1e-6, atol=1e-11)
        errors = [compare.Tally.of(each, own[key]).error for each in (parked[key], expected)]
        assert expected.own_error > 1 or errors[0] == pytest.approx(errors[1], rel=1e-3)

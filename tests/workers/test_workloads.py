import random

import pytest
import torch

from kopt.config.settings import Settings
from kopt.errors import InputError
from kopt.judge.task import ranges
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import Inputs
from kopt.records import Point, Range
from kopt.source.tasks import load_task

HEAD = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, *args, **kwargs): ...\n"


@pytest.fixture
def load(tmp_path):
    def load(source, head=HEAD, **settings):
        (tmp_path / "task.py").write_text(head + source)
        return LoadedTask(load_task(tmp_path / "task.py", Settings(**settings)), torch.device("cpu"))

    return load


def empty(*shape):
    return torch.empty(shape, device="meta")


def infer(*calls):
    return ranges.infer([Inputs.of((tuple(call), {})).specs() for call in calls])


@pytest.mark.parametrize(
    ("calls", "signature", "bounds"),
    [
        ([(empty(4, 8), 4)], [(4, 8), None], []),
        ([(empty(n, 8), empty(n)) for n in (9, 2)], [("n0", 8), ("n0",)], [(2, 9)]),
        ([(empty(n), empty(n + 1), empty(2 * n)) for n in (5, 9)], [("n0",), ("n0+1",), ("2*n0",)], [(5, 9)]),
        ([(empty(3 * n, 4 * n),) for n in (5, 9)], [("3*n0", "4*n0")], [(5, 9)]),
        ([(empty(b, t),) for b, t in ((1, 50), (4, 7))], [("n0", "n1")], [(1, 4), (7, 50)]),
        (
            [(empty(b, t, 6), b * t * 6, t) for b, t in ((2, 50), (4, 7))],
            [("n0", "n1", 6), "6*n1*n0", "n1"],
            [(2, 4), (7, 50)],
        ),
        (
            [(empty(a), empty(b), empty(a + b)) for a, b in ((1, 9), (3, 20), (7, 11))],
            [("n0",), ("n1",), ("n0+n1",)],
            [(1, 7), (9, 20)],
        ),
        ([(empty(8), start) for start in (0, 40)], [(8,), "n0"], [(0, 40)]),
    ],
)
def test_sizes_that_move_together_are_one(calls, signature, bounds):
    workload, _ = infer(*calls)
    assert [spec.shape if spec.dtype else spec.follows for spec in workload.inputs] == signature
    assert [(each.low, each.high) for each in workload.ranges] == bounds


@pytest.mark.parametrize(
    "make",
    [
        lambda b, t: empty(b, t, 6).transpose(1, 2),
        lambda b, t: empty(b, t, 18)[..., :6],
        lambda b, t: empty(b, 99)[:, :t],
        lambda b, t: empty(1, t).expand(b, t),
        lambda b, t: empty(b, 3, t, t + 2).contiguous(memory_format=torch.channels_last),
    ],
)
def test_strides_hold_between_the_examples(make):
    workload, _ = infer(*[(make(b, t),) for b, t in ((1, 40), (3, 7), (8, 21))])
    [spec] = workload.inputs_at({"n0": 5, "n1": 13})
    assert (spec.shape, spec.stride) == (make(5, 13).shape, make(5, 13).stride())


def test_many_examples_become_a_few_weighted_points_in_their_whole_ranges():
    chance = random.Random(0)
    sizes = [(chance.randint(1, 24), chance.randint(6, 200)) for _ in range(200)]
    workload, _ = infer(*[(empty(*each),) for each in sizes])
    assert len(workload.points) == ranges.MOST_POINTS
    assert [(each.low, each.high) for each in workload.ranges] == [(min(s), max(s)) for s in zip(*sizes, strict=True)]
    assert infer((empty(2),), (empty(5),), (empty(2),))[0].points == (Point({"n0": 2}, 2), Point({"n0": 5}, 1))


@pytest.mark.parametrize("other", [(empty(3).half(), 1.0), (empty(3, 1), 1.0), (empty(3), 2.0), (empty(3),)])
def test_examples_of_different_kinds_are_refused(other):
    with pytest.raises(InputError, match=r"args\[\d\] is .* in the first and .* in number 2"):
        infer((empty(2), 1.0), other)


def test_inputs_between_the_examples_keep_their_meaning(load):
    loaded = load("""
def example(b, t):
    lengths = torch.randint(1, t + 1, (b,))
    lengths[0] = t
    causal = torch.ones(t, t).tril().bool()
    order, tokens = torch.randint(t, (b, t)), torch.randint(5000, (b, t))
    mask = torch.arange(t) < lengths[:, None]
    return [torch.randn(b, t, 4), mask, causal, lengths, order, tokens, torch.arange(t), t]
def get_input_sets():
    return [example(2, 90), example(9, 10), example(4, 40)]
""")
    assert loaded.inputs(0)[0][0].shape == (2, 90, 4)
    for b, t in ((3, 11), (4, 33), (9, 90)):
        (x, mask, causal, lengths, order, tokens, positions, count), _ = loaded.inputs(1, {"n0": b, "n1": t})
        assert x.shape == (b, t, 4) and x.unique().numel() > 0.9 * x.numel() and count == t
        assert mask[:, 0].all() and (mask.int().diff() <= 0).all() and causal.equal(torch.ones(t, t).tril().bool())
        assert lengths.min() >= 1 and lengths.max() == t and order.max() < t < tokens.max()
        assert positions.tolist() == list(range(t))


def test_repeated_inputs_flags(load):
    assert load("", inputs=("f32[4,8],4", "f32[9,8],9")).workload.ranges == (Range("n0", 4, 9),)


DECLARED = """
def get_workload():
    points = [{"sizes": {"batch": 2, "past": 9}, "weight": 3}, {"sizes": {"batch": 8, "past": 30}}]
    return {"ranges": {"batch": (1, 16), "past": (2, 500)}, "points": points, "shapes": {"args[2]": ["(past+1)//2"]}}
def get_inputs_at(batch, past):
    return [torch.randn(batch, past), torch.randn(batch, past + 1), torch.randn((past + 1) // 2)]
def get_input_sets():
    return [[tensor.abs() for tensor in get_inputs_at(*sizes)] for sizes in ((2, 9), (8, 30))]
"""


def test_a_declared_workload_takes_recorded_inputs_at_its_points_and_made_ones_between(load):
    loaded = load(DECLARED)
    assert [spec.shape for spec in loaded.workload.inputs] == [("batch", "past"), ("batch", "past+1"), ("(past+1)//2",)]
    assert [point.weight for point in loaded.workload.points] == [3, 1]
    assert loaded.inputs(0)[0][0].shape == (8, 30) and loaded.inputs(0)[0][0].min() >= 0
    between = loaded.inputs(0, {"batch": 16, "past": 101})[0]
    assert between[2].shape == (51,) and between[0].min() < 0


def test_a_declared_range_of_two_sizes_is_not_taken_for_a_number(load):
    loaded = load(DECLARED.replace("(1, 16)", "(1, 2)").replace('"batch": 8', '"batch": 2'))
    assert loaded.workload.inputs[0].shape == ("batch", "past")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"past": 30', '"past": 900', "does not lie in"),
        ('"weight": 3', '"weight": 0', "weight"),
        ('//2"]', '"]', "declare"),
    ],
)
def test_a_wrong_declaration_is_bad_input(load, old, new, cause):
    with pytest.raises(InputError, match=cause):
        load(DECLARED.replace(old, new)).draw(0)


def test_a_device_among_the_arguments_is_the_real_one_though_no_memory_is_spent(load):
    loaded = load("def get_inputs():\n    x = torch.randn(2**40)\n    return [x, {'device': x.device}]")
    assert loaded.workload.inputs[1].value == "device(type='cpu')"

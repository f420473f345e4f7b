import pytest
import torch

from kopt.synth.codegen.emit import calls_of
from tests.synth.helpers import assert_agrees, build, graph_of, load, seed_of
from tests.synth.modules import task

WEIGHT = "self.weight = nn.Parameter(torch.randn(37))"


def calls(source):
    return [node.target.overloadpacket.__name__ for node in calls_of(graph_of(source))[:-1]]


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        ("return (x.sin() + x.sin()).cos()", ["sin", "add", "cos"]),
        ("return (x.clone().t().t()[:, :] * 1.0 + 0).double().float().sin()", ["sin"]),
        ("return torch.cat([x.new_empty(0), x.view(-1).view(37, 5).view(5, 37)], -2).sin()", ["sin"]),
        ("return x.half().float().sin()", ["to", "to", "sin"]),
        ("return (x * 0.0).reciprocal().sign() + (x * -0.0).reciprocal().sign() * 2", None),
        ("y, z = x.sin(), x.sin()\ny[0] = 0\nreturn y + z", None),
        ("y = x.clone()\nx.add_(1)\nreturn y + x", None),
        ("return x * self.weight.exp().neg() + torch.arange(37.0).cos()", ["mul", "add"]),
    ],
)
def test_needless_calls_go_and_the_result_stays(forward, left):
    source = task(forward, init=WEIGHT)
    assert left is None or calls(source) == left
    assert_agrees(seed_of(source, [])[0])


def test_results_share_no_memory_with_each_other_or_with_what_is_kept():
    seed, _ = seed_of(task("return x.clone(), x.sin(), x.sin(), self.weight.exp()[1:]", init=WEIGHT), [])
    model, [x] = build(seed, "ModelNew"), load(seed).get_inputs()
    with torch.no_grad():
        tensors = [x, *model(x), *model(x)]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors)


def test_random_values_are_drawn_in_every_call():
    assert calls(task("return x + torch.rand(37) - torch.rand(37)")) == ["rand", "add", "rand", "sub"]


def test_a_weight_that_is_stored_in_fewer_bits_is_not_kept_widened():
    init = "self.register_buffer('packed', torch.empty(4096, 4096, dtype=torch.int8))"
    assert calls(task("return x @ self.packed.float()", inputs="torch.randn(1, 4096)", init=init)) == ["to", "matmul"]

import itertools

import pytest
import sympy
import torch

from kopt.hw import cpu
from kopt.records import Range
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.sizes import emit_size, symbols_in
from kopt.synth.context import Context
from kopt.synth.graph.domain import Domain, symbol_of
from kopt.synth.graph.ir import value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.sizes import NeedsFixedSize, SizeEnv, always, largest, smallest, typical
from kopt.synth.graph.specs import spec_of
from kopt.synth.recipes import Recipe
from kopt.synth.rewriting import rewrite
from tests.synth.helpers import assert_agrees, graph_of, graphs_of, seed_of
from tests.synth.modules import ranged, task

aten = torch.ops.aten
SHAPES = [(1, 1, 8), (6, 40, 8), (1, 16, 8), (4, 1, 8), (2, 3, 8)]


def bounds(graph):
    return [(each.low, each.high) for each in graph.sizes.domain.ranges]


@pytest.fixture
def n():
    return SizeEnv(Domain((Range("n", 1, 40),)), {"n": 17}, {"n": 16}).sizes["n"]


def test_questions_about_a_free_size_leave_no_trace(n):
    assert (typical(3 * n), smallest(3 * n), largest(3 * n + 1)) == (48, 3, 121)
    assert always(n <= 40) and not always(n < 40)
    assert n != 17 and n % 16 != 0 and n > 1 and n < 41 and 2 * n == n + n
    for question in (lambda: bool(n < 20), lambda: int(n), lambda: bool(n >= 2)):
        with pytest.raises(NeedsFixedSize):
            question()
    assert (smallest(n), largest(n), symbols_in(n, 5)) == (1, 40, ("size_n",))


def test_the_text_of_a_size_holds_wherever_it_stands_and_whichever_way_division_rounds(n):
    class Truncating(int):
        def __floordiv__(self, other):
            return int(int(self) / other)

        def __add__(self, other):
            return Truncating(int(self) + other)

        def __sub__(self, other):
            return Truncating(int(self) - other)

        __radd__ = __add__

    formulas = ("n + 1", "n * n * 3", "(n - 3) // 2 + 2", "2 * ((n - 5) // 4)", "most(n - 7, 2)", "(n + 1) % 4")
    for formula, size in itertools.product(formulas, range(1, 41)):
        text = emit_size(eval(formula, {"n": n, "most": torch.sym_max}))
        assert eval(f"5 - {text} * 2", {"size_n": Truncating(size)}) == 5 - eval(formula, {"n": size, "most": max}) * 2


def test_guards_become_ranges_where_they_can():
    n, m = symbol_of("n"), symbol_of("m")
    whole = Domain((Range("n", 1, 40), Range("m", 1, 9)))
    part = whole.narrowed([sympy.Ne(n, 1), 3 * n < 31, sympy.Ne(n, m)])
    assert part == Domain((Range("n", 2, 10), Range("m", 1, 9)), (sympy.Ne(n, m),))
    missed = whole.outside([part, whole.narrowed([n > 10]), whole.narrowed([n < 2])], [{"n": 23, "m": 5}])
    assert missed["n"] == missed["m"]
    assert whole.outside([whole.narrowed([n > 10]), whole.narrowed([n < 11])], [{"n": 23, "m": 5}]) is None


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["plain", "compiled"])
def compiled(request):
    cpu.activate()
    return request.param


@pytest.mark.parametrize(
    "forward",
    [
        "return [self.fc(self.fc(each).sin()) for each in (x[0], x[:, 0].contiguous())]",
        "return F.layer_norm(x, [8]).softmax(1).cumsum(1) + x.amax((0, 1))",
        "return self.fc(x.transpose(0, 1).contiguous()).view(len(x), -1) / x.shape[1]",
        "return F.scaled_dot_product_attention(*[x.view(*x.shape[:2], 2, 4).transpose(1, 2)] * 3, is_causal=True)",
        "return F.conv1d(x.transpose(1, 2), self.fc.weight[..., None], stride=2) + torch.arange((x.size(1) + 1) // 2)",
        "return torch.addcmul(x, x, x).reshape(-1, 8) @ self.fc.weight, x.shape[0] * 2",
    ],
)
def test_one_graph_serves_every_size_from_one_up(forward, compiled):
    source = ranged(forward, SHAPES, init="self.fc = nn.Linear(8, 8)")
    [graph] = graphs_of(source)
    assert bounds(graph) == [(1, 6), (1, 40)]
    assert_agrees(seed_of(source, [], compiled=compiled)[0])


@pytest.mark.parametrize(
    ("forward", "lengths"),
    [
        ("return x.sin() if x.shape[1] > 12 else x.cos()", [(1, 12), (13, 40)]),
        ("return x.squeeze(1) * 2", [(1, 1), (2, 40)]),
        ("return x[:, 1:].sum(1)", [(1, 1), (2, 40)]),
        pytest.param(
            "return sum(x[:, step] for step in range(x.shape[1]))",
            [(1, 1), (3, 3), (16, 16), (40, 40)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_where_the_size_decides_what_is_computed_each_part_has_its_graph(forward, lengths, compiled):
    source = ranged(forward, [(3, length, 8) for length in (1, 40, 16, 3)])
    graphs = graphs_of(source)
    assert set(lengths) <= {bounds(graph)[0] for graph in graphs}
    assert all(sum(graph.sizes.domain.holds({"n0": size}) for graph in graphs) == 1 for size in (1, 3, 16, 40))
    assert_agrees(seed_of(source, [], compiled=compiled)[0])


DOUBLE = """\
def double(x, size_n0, size_n1):
    assert x.shape[:2] == (size_n0, size_n1)
    return x * 2
"""


def test_a_recipe_that_needs_a_fixed_size_is_left_out_and_the_next_sees_free_ones():
    def rigid(graph, context):
        node = next(graph.find(aten.mul))
        graph.replace(node, node.args[0])
        int(value(graph.nodes[0]).shape[0])

    def flexible(graph, context):
        node = next(graph.find(aten.mul))
        launcher = Launcher("double", DOUBLE, sizes=symbols_in(node))
        with graph.before(node):
            graph.replace(node, graph.launch(launcher, node.args[0], returns=spec_of(value(node))))

    source = ranged("return (x * 2).sin()", SHAPES)
    graph = graph_of(source)
    rewritten = rewrite(graph, [Recipe("rigid", rigid), Recipe("flexible", flexible)], Context(graph.device))
    assert rewritten.applied == ("flexible",)
    assert [(name, type(error)) for name, error in rewritten.faults] == [("rigid", NeedsFixedSize)]
    assert bounds(rewritten.graph) == [(1, 6), (1, 40)]
    assert_agrees(Draft.plain(rewritten.graph, source).source())


@pytest.mark.parametrize(
    "forward",
    [
        "rows, columns = torch.where(x > 1)\nreturn torch.zeros(5).index_add_(0, rows, x[rows, columns])",
        "kept = x[x[:, 0] > 0]\nreturn kept.reshape(len(kept) * 4, 3).sum(0)",
        "count = (x[0] > 0).sum().item()\nreturn x[:, :count].sum(1) + torch.ones(count + 1).sum()",
        "counts = (x[:, 0] > 0).long().bincount(minlength=2)[:2]\n"
        "return torch.stack([part.sum(0) for part in x.split(counts.tolist())])",
        "return x * x.max().item()",
    ],
)
def test_sizes_that_depend_on_the_data_are_worked_out_in_the_call(forward, compiled):
    assert_agrees(seed_of(task(forward, inputs="torch.randn(5, 12)"), [], compiled=compiled)[0])

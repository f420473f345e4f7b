import pytest
import torch

import kopt
from kopt.synth.codegen.assemble import Draft
from kopt.synth.context import Context
from kopt.synth.graph.capture import NotCapturable
from kopt.synth.graph.ir import arguments, value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.specs import dense_spec
from kopt.synth.recipes import Recipe
from kopt.synth.rewriting import rewrite, variants
from tests.synth.helpers import assert_agrees, assert_close, build, graph_of, load, seed_of
from tests.synth.modules import CONVOLUTION_BLOCK, TASKS, task

aten = torch.ops.aten


def operators(graph):
    return [node.target.overloadpacket for node in graph.nodes if hasattr(node.target, "overloadpacket")]


@pytest.mark.parametrize("name", TASKS)
def test_plain_calls_repeat_the_module(name):
    assert_agrees(seed_of(TASKS[name], [])[0])


def test_recipes_see_whole_operators_without_dropout_or_in_place_calls():
    graph = graph_of(CONVOLUTION_BLOCK, training=False)
    assert operators(graph) == [aten.conv2d, aten.batch_norm, aten.relu, aten.conv2d, aten.cat]
    assert arguments(next(graph.find(aten.conv2d)))["padding"] == [1, 1]
    assert value(next(graph.find(aten.cat))).shape == (2, 7, 7, 9)


def test_unused_results_are_dropped_but_buffer_updates_are_not():
    graph = graph_of(task("self.norm(x)\nx.sin()\nreturn x + 1", init="self.norm = nn.BatchNorm1d(37)"))
    assert aten.batch_norm in operators(graph)
    assert aten.sin not in operators(graph)


def test_a_forward_pass_that_counts_in_python_is_refused():
    with pytest.raises(NotCapturable, match=r"self\.steps"):
        graph_of(task("self.steps += 1\nreturn x * self.steps", init="self.steps = 0"))


def test_channels_last_keeps_the_result_contiguous_and_follows_the_weights():
    seed, _ = seed_of(CONVOLUTION_BLOCK, [], channels_last=True)
    assert "channels_last" in seed
    assert_agrees(seed)
    model = build(seed, "ModelNew")
    model.body[3].p = 0.0
    with torch.no_grad():
        assert model(*load(seed).get_inputs()).is_contiguous()


@pytest.mark.parametrize("change", ["shape", "strides", "mode", "mode of a norm", "gradients"])
def test_other_calls_go_to_the_original(change):
    seed, _ = seed_of(CONVOLUTION_BLOCK, [])
    reference, candidate = build(seed), build(seed, "ModelNew")
    x = torch.randn(2, 3, 7, 9)
    x = {"shape": x[:1], "strides": x.contiguous(memory_format=torch.channels_last)}.get(change, x)
    for module in (reference, candidate):
        module.body[3].p = 0.0
        {"mode": module, "mode of a norm": module.body[1]}.get(change, torch.nn.Identity()).eval()
    with torch.set_grad_enabled(change == "gradients"), pytest.warns(UserWarning, match="original code"):
        assert_close(candidate(x), reference(x))


@pytest.mark.parametrize(
    ("forward", "shared"),
    [("return self.rnn(F.dropout(x, 0.5, self.training))[0]", True), ("return x * (2 if self.training else 3)", False)],
)
def test_a_seed_serves_both_modes_where_they_agree(forward, shared):
    source = task(forward, init="self.rnn = nn.GRU(37, 4)")
    seed, _ = seed_of(source, [])
    assert set(graph_of(source).modes) == ({"train", "eval"} if shared else {"train"})
    if shared:
        assert_agrees(seed, training=False)


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.state = None", "self.state = x if self.state is None else self.state + x\nreturn self.state * 2"),
        ("", "if not hasattr(self, 'table'):\n    self.table = torch.arange(37.0)\nreturn x * self.table"),
        ("self.state = torch.ones(37)", "self.state = self.state * x\nreturn self.state + 1"),
    ],
)
def test_state_that_the_first_call_creates_is_used_by_later_ones(init, forward):
    module = load(seed_of(task(forward, init=init), [])[0])
    reference, candidate = module.Model(), module.ModelNew()
    with torch.no_grad():
        inputs = [torch.randn(5, 37) for _ in range(3)]
        expected = [reference(x) for x in inputs]
        first = candidate(inputs[0])
        assert_close([first, *map(candidate, inputs[1:])], expected)
    assert kopt.stats(candidate).fast_calls == 2


SCALE = Launcher(
    "scale",
    """\
SCALE_KNOBS = {"FACTOR": 2}
calls = []


def scale(tensor):
    calls.append(tensor.stride())
    return (tensor * SCALE_KNOBS["FACTOR"]).contiguous()
""",
)


def doubling(graph, context):
    for node in graph.find(aten.mul.Tensor):
        with graph.before(node):
            if context.choose("doubling", ("launcher", "sum")) == "sum":
                doubled = graph.call(aten.add.Tensor, node.args[0], node.args[0])
            else:
                doubled = graph.launch(SCALE, node.args[0], returns=dense_spec(value(node).shape, torch.float32))
        graph.replace(node, graph.once(doubled))


DOUBLING = Recipe("doubling", doubling)
DOUBLES = task("return (x.t() * 2).t() + self.bias * 2", init="self.bias = nn.Parameter(torch.randn(37))")


def test_each_use_of_a_launcher_has_its_own_knobs_and_weights_are_prepared_once():
    graph = graph_of(DOUBLES)
    seed = Draft.plain(rewrite(graph, [DOUBLING], Context(graph.device)).graph, DOUBLES).source()
    assert_agrees(seed)
    module = load(seed)
    assert module.SCALE_KNOBS is not module.SCALE_2_KNOBS
    model, x = module.ModelNew(), torch.randn(5, 37)
    with torch.no_grad():
        for _ in range(3):
            model(x)
        assert (module.calls, module.calls_2) == ([(1, 37)] * 3, [(1,)])
        model.bias = torch.nn.Parameter(torch.ones(37))
        assert_close(model(x), x * 2 + 2)


def test_alternatives_become_variants_and_a_faulty_recipe_is_left_out():
    def faulty(graph, context):
        graph.replace(next(graph.find(aten.add)), graph.nodes[0])
        raise KeyError("half done")

    graph = graph_of(DOUBLES)
    found = list(variants(graph, [Recipe("faulty", faulty), DOUBLING], Context(graph.device)))
    assert [variant.origin() for variant in found] == ["recipe:doubling", "recipe:doubling+doubling=sum"]
    for variant in found:
        assert [name for name, _ in variant.rewritten.faults] == ["faulty"]
        assert_agrees(Draft.plain(variant.rewritten.graph, DOUBLES).source())

"""One-line modules, rewritten by a recipe and compared with the same module in float64."""

import copy
from dataclasses import dataclass, replace

import torch
from torch.utils import _pytree as pytree

import kopt
from kopt.records.target import target_of
from kopt.synth.codegen.assemble import Draft
from kopt.synth.context import Context
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite
from tests.synth.helpers import graph_of, load

# With these, recipes plan for that card, and the CPU backend runs what they write.
H100 = {"target": target_of("sm_90"), "units": 132}

TASK = """\
import math

import torch
import kopt
import torch.nn.functional as F
from torch import nn
from torch import rand, randint, randn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {layers}

    def forward(self, {names}):
        {forward}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""


@dataclass(frozen=True)
class Snippet:
    inputs: str  # they arrive as x, y, z and w
    forward: str  # statements, the last of which is returned
    layers: str = ""  # they become self.a, self.b and self.c
    training: bool = True

    @property
    def source(self):
        *statements, result = self.forward.split("; ")
        layers = [
            f"self.{name} = {layer}" for name, layer in zip("abcdef", self.layers.split("; "), strict=False) if layer
        ]
        return TASK.format(
            layers="\n        ".join(layers),
            names="x, y=None, z=None, w=None",
            forward="\n        ".join([*statements, f"return {result}"]),
            inputs=self.inputs,
        )


@dataclass(frozen=True)
class Whole:
    """A task's whole source, where a `Snippet` is expected."""

    source: str
    training: bool = True


def context_for(arch, units, **fields):
    """What recipes would be told on that GPU."""
    return replace(Context.planning_for(target_of(arch), units, torch.device("cpu")), **fields)


def rewritten(snippet, recipe, on="cpu", **context):
    """The graph after one recipe. Keywords set fields of its `Context`."""
    graph = graph_of(snippet.source, on, snippet.training)
    recipes = [each for each in RECIPES if each.name in recipe.split()]
    result = rewrite(graph, recipes, replace(Context.of(graph.device), **context))
    for _, error in result.faults:
        raise error
    return result.graph


def seed_for(snippet, recipe, on="cpu", **context):
    graph = rewritten(snippet, recipe, on, **context)
    assert graph.launches(), f"{recipe} did not match"
    return Draft.plain(graph, snippet.source).source()


def leftovers(graph):
    """The names of the ATen calls that remain."""
    calls = (node.target for node in graph.nodes if not node.meta.get("once"))
    return [each.overloadpacket.__name__ for each in calls if isinstance(each, torch._ops.OpOverload)]


def errors(seed, on="cpu", training=True, calls=2, knobs=None):
    """The worst relative errors of the seed and of the module itself, with new weights and inputs for each call."""
    task = load(seed)
    for name, table in vars(task).items():
        if name.endswith("_KNOBS"):
            table.update({key: each for key, each in (knobs or {}).items() if key in table})
    torch.manual_seed(0)
    with torch.device(on):
        reference, candidate = task.Model().train(training), task.ModelNew().train(training)
    worst = [0.0, 0.0]
    for _ in range(calls):
        with torch.device(on), torch.no_grad():
            inputs = task.get_inputs()
            for weight in reference.parameters():
                weight.add_(torch.randn_like(weight) * 0.3 * (weight.abs().mean() + 0.01))
            candidate.load_state_dict(reference.state_dict())
            exact = copy.deepcopy(reference).double()
            wide = [each.double() if each.is_floating_point() else each for each in inputs]
            wanted = _outcome(exact(*wide), exact)
            own = _outcome(reference(*copy.deepcopy(inputs)), reference)
            got = _outcome(candidate(*inputs), candidate)
        assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in own]
        worst = [max(before, *map(_error, side, wanted)) for before, side in zip(worst, (got, own), strict=True)]
    assert kopt.stats(candidate).reasons == {}
    return tuple(worst)


def assert_accurate(seed, on="cpu", training=True, floor=3e-6, **options):
    error, own = errors(seed, on, training, **options)
    assert error <= max(floor, 3 * own)


def _outcome(result, module):
    return [*pytree.tree_leaves(result), *module.buffers()]


def _error(got, wanted):
    finite = wanted.isfinite()
    torch.testing.assert_close(got.double()[~finite], wanted.double()[~finite], equal_nan=True)
    gap = (got.double() - wanted)[finite].norm() / wanted.double()[finite].norm().clamp_min(1e-30)
    return gap.nan_to_num(float("inf")).item()

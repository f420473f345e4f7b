"""Builds seeds from a task's source, and checks them against its reference."""

import copy
import importlib.util
import itertools
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import kopt.hw.cpu
from kopt.judge.task import ranges
from kopt.judge.task.dropout import turn_off_modules
from kopt.judge.task.values import Inputs
from kopt.synth.codegen.assemble import Draft, seed_source
from kopt.synth.codegen.program import Program
from kopt.synth.context import Context
from kopt.synth.graph.capture import capture
from kopt.synth.graph.cases import capture_cases, with_free_sizes
from kopt.synth.recipes import RECIPES
from kopt.synth.rewriting import rewrite

_FOLDER = tempfile.TemporaryDirectory(prefix="kopt-seeds-")
_NUMBERS = itertools.count()


def load(source):
    """The source as a module. Triton needs a real file."""
    kopt.hw.cpu.activate()
    name = f"generated_{next(_NUMBERS)}"
    path = Path(_FOLDER.name, f"{name}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(source, name="Model", device="cpu", training=True):
    task = load(source)
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(task, name)(*task.get_init_inputs()).train(training)


def graphs_of(source, device="cpu", training=True):
    """A graph for each case. A task with `get_input_sets` has free sizes."""
    task, device = load(source), torch.empty(0, device=device).device
    with torch.device("meta"):
        examples = input_sets(task)
    workload, _ = ranges.infer([Inputs.of((tuple(inputs), {})).specs() for inputs in examples])

    def trace(fake_mode):
        args, kwargs = with_free_sizes(tuple(examples[0]), {}, workload, fake_mode, device)
        return capture(build(source, device=device, training=training), args, kwargs, fake_mode, device)

    return capture_cases(workload, trace)


def graph_of(source, device="cpu", training=True):
    return graphs_of(source, device, training)[0]


def input_sets(task):
    return task.get_input_sets() if hasattr(task, "get_input_sets") else [task.get_inputs()]


def seed_of(source, recipes=None, device="cpu", training=True, **context):
    """A candidate's source, and the recipes that matched. Keywords set fields of the recipes' `Context`."""
    chosen = [recipe for recipe in RECIPES if recipes is None or recipe.name in recipes]
    graphs = graphs_of(source, device, training)
    cases = [rewrite(graph, chosen, replace(Context.of(graph.device), **context)) for graph in graphs]
    for rewritten in cases:
        for _, error in rewritten.faults:
            raise error
    program = Program(source)
    if context.get("compiled"):
        from kopt.synth.inductor import lift

        return seed_source(lift([each.graph for each in cases], program).drafts), cases[0].applied
    return seed_source([Draft.plain(each.graph, program) for each in cases]), cases[0].applied


def assert_agrees(seed, device="cpu", training=True, tolerance=1e-5):
    """Results, buffers and inputs agree over three calls or each set of inputs, with new weights and no fallback."""
    task = load(seed)
    with torch.device(device):
        reference, candidate = (kind(*task.get_init_inputs()).train(training) for kind in (task.Model, task.ModelNew))
    turn_off_modules(reference)
    turn_off_modules(candidate)
    for name, item in vars(reference).items():
        if isinstance(item, torch.Tensor):
            setattr(candidate, name, item.clone())
    for call in range(max(3, len(input_sets(task)))):
        torch.manual_seed(call)
        with torch.device(device):
            sets = input_sets(task)
        inputs = sets[call % len(sets)]
        twins = copy.deepcopy(inputs)
        with torch.no_grad():
            for weight in reference.parameters():
                weight.add_(torch.randn_like(weight) * 0.1 * (weight.abs().mean() + 0.01))
            candidate.load_state_dict(reference.state_dict())
            expected = (reference(*inputs), dict(reference.named_buffers()), inputs)
            actual = (candidate(*twins), dict(candidate.named_buffers()), twins)
        assert_close(actual, expected, tolerance)
    assert kopt.stats(candidate).reasons == {}


def assert_close(actual, expected, tolerance=1e-5):
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for (path, got), wanted in zip(pytree.tree_flatten_with_path(actual)[0], pytree.tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), pytree.keystr(path)
        error = (got.double() - wanted.double()).norm() / wanted.double().norm().clamp_min(1e-30)
        assert error <= tolerance, f"{pytree.keystr(path)} is off by {error:.2e}"

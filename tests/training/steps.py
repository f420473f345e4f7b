"""Builds training seeds from a task's source, and compares their gradients with the reference's."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

import kopt.hw.cpu
from kopt.judge.task import dropout, tasks
from kopt.records import Task
from kopt.synth.codegen.assemble import Draft
from kopt.synth.inductor import Lifted
from kopt.synth.training.planner import HALF_RECIPES, Choice, TrainingPlanner
from kopt.synth.training.rules import RULES
from tests.backend import quick
from tests.synth.helpers import assert_close, input_sets, load

IMPORTS = "import torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"


@contextmanager
def loaded_task(source, device="cpu", **settings):
    """Loading a task turns dropout off for good, which other tests must not feel."""
    kopt.hw.cpu.activate()
    with (
        mock.patch.dict(vars(functional)),
        mock.patch.object(torch, "dropout", torch.dropout),
        mock.patch.multiple(dropout.FunctionalDropout, installed=False, was_active=False),
        torch.no_grad(),
    ):
        yield tasks.load(
            Task("task", "task.py", source, backward=True, **settings), torch.empty(0, device=device).device
        )


def seed_of(source, rules=(), recipes=(), answers=None, device="cpu", precision="reference", plain=False, **context):
    """A seed's source, and the rules and recipes that matched. Keywords set fields of their `Context`.

    A `plain` seed leaves to PyTorch what Inductor would write, and so is made in a fraction of the time.
    """
    with (
        loaded_task(source, device, precision=precision) as loaded,
        mock.patch("kopt.synth.training.planner._lift", _plain) if plain else nullcontext(),
    ):
        planner = TrainingPlanner(loaded, "recipes")
        planner.context = replace(planner.context, **context)
        planner.trace()
        chosen = [each for each in RULES if each.name in rules], [each for each in HALF_RECIPES if each.name in recipes]
        made = planner.make(Choice(*chosen, answers or {}))
    for error in (*made.faults.values(), *filter(None, [made.failure])):
        raise error
    return made.source, tuple(made.applied)


def plain_seed(loaded):
    """For `bundles_for`."""
    if not loaded.task.backward:
        return quick.plain_seed(loaded)
    planner = TrainingPlanner(loaded, "compiler")
    planner.trace()
    with mock.patch("kopt.synth.training.planner._lift", _plain):
        made = planner.make(Choice())
    if made.failure:
        raise made.failure
    return made.source


def _plain(graph, program):
    return Lifted([Draft.plain(graph, program)])


def pair_of(seed, device="cpu"):
    """The seed's file, its original and its fast module, with equal weights."""
    file = load(seed)
    torch.manual_seed(0)
    with torch.device(device):
        original, fast = (kind(*getattr(file, "get_init_inputs", list)()) for kind in (file.Model, file.ModelNew))
    with torch.no_grad():
        for weight in original.parameters():
            weight.add_(torch.randn_like(weight) * 0.1 * (weight.abs().mean() + 0.01))
    fast.load_state_dict(original.state_dict())
    return file, original, fast


def step(model, inputs, seed=0):
    """Its results, its gradients for fixed cotangents, and its buffers."""
    inputs = [each.detach().requires_grad_() if each.is_floating_point() else each for each in inputs]
    torch.manual_seed(seed)
    with torch.enable_grad():
        results = [each for each in pytree.tree_leaves(model(*inputs)) if torch.is_tensor(each)]
    sources = {name: each for name, each in (*model.named_parameters(), *enumerate(inputs)) if each.requires_grad}
    outputs = [each for each in results if each.requires_grad]
    cotangents = [
        (torch.arange(each.numel()) * 0.77 + 1).sin().to(torch.bfloat16).view(each.shape).to(each) for each in outputs
    ]
    gradients = torch.autograd.grad(outputs, list(sources.values()), cotangents, allow_unused=True)
    return [each.detach() for each in results], dict(zip(sources, gradients, strict=True)), dict(model.named_buffers())


def assert_trains_alike(seed, tolerance=2e-5, device="cpu", in_float64=False):
    file, original, fast = pair_of(seed, device)
    reference = copy.deepcopy(original).double() if in_float64 else original
    with torch.device(device):
        sets = input_sets(file)
    for number, inputs in enumerate(sets):
        found = step(fast, inputs, number)
        if in_float64:
            found = pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, found)
            inputs = [each.double() if each.is_floating_point() else each for each in inputs]
        wanted = step(reference, inputs, number)
        wanted = pytree.tree_map_only(
            torch.Tensor, lambda x: x.double() if in_float64 and x.is_floating_point() else x, wanted
        )
        assert_close(found, wanted, tolerance)
    assert (kopt.stats(fast).fast_calls, kopt.stats(fast).reasons) == (len(sets), {})


def assert_as_exact(seed, floor=3e-6, factor=2, device="cpu"):
    """Against float64, no result or gradient is much worse than the original's."""
    file, original, fast = pair_of(seed, device)
    with torch.device(device):
        sets = input_sets(file)
    for inputs in sets:
        wide = [each.double() if each.is_floating_point() else each for each in inputs]
        wanted = pytree.tree_flatten_with_path(step(copy.deepcopy(original).double(), wide)[:2])[0]
        found, usual = (pytree.tree_leaves(step(each, inputs)[:2]) for each in (fast, original))
        for (path, exact), ours, theirs in zip(wanted, found, usual, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            error, own = (((each - exact).norm() / exact.norm()).item() for each in (ours, theirs))
            assert error <= max(floor, factor * own, torch.finfo(ours.dtype).eps / 2), pytree.keystr(path)
    assert kopt.stats(fast).reasons == {}

"""Rolls a Python loop over time back into one kernel, which keeps the states in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, storages, value
from kopt.synth.graph.ordering import can_move_readers, restore_order
from kopt.synth.kernels.scan.assignments import join_growing_results, remove_writes
from kopt.synth.kernels.scan.complex_numbers import split_complex_numbers
from kopt.synth.kernels.scan.derivation import Derivation, NoScan, Uses
from kopt.synth.kernels.scan.emit import Roles
from kopt.synth.kernels.scan.lifting import Lifter, NotLiftable
from kopt.synth.kernels.scan.loops import LEAST_STEPS, Loop, find_loops, slice_of
from kopt.synth.kernels.scan.respelling import respell
from kopt.synth.kernels.scan.staged import launch_staged
from kopt.synth.kernels.scan.step import Scan
from kopt.synth.kernels.scan.tables import tabulate

aten = torch.ops.aten

_MOST_REPEATS = 4

Launching = Callable[[Graph, Scan, Roles, Use, Context], list[fx.Node]]


def rewrite(graph: Graph, context: Context, launch: Launching = launch_staged) -> None:
    taken = Counter((each.source, each.dim) for each in set(map(slice_of, graph.nodes)) if each)
    if max(taken.values(), default=0) < LEAST_STEPS:
        return
    trial = graph.copy()  # what prepares a loop is of no use unless that is then rolled
    remove_writes(trial)
    join_growing_results(trial)
    split_complex_numbers(trial)
    respell(trial)
    edits = trial.edits
    while _roll_one(trial, context, launch) or _roll_one_with_tables(trial, context, launch):
        trial.prune()
        trial.refresh()
    if trial.edits > edits:
        graph.adopt(trial)


def _roll_one(graph: Graph, context: Context, launch: Launching) -> bool:
    return any(_roll(graph, loop, context, launch) for loop in find_loops(graph))


def _roll_one_with_tables(graph: Graph, context: Context, launch: Launching) -> bool:
    trial = graph.copy()
    if any(tabulate(trial, loop) for loop in find_loops(trial, loosely=True)) and _roll_one(trial, context, launch):
        graph.adopt(trial)
        return True
    return False


def _roll(graph: Graph, loop: Loop, context: Context, launch: Launching) -> bool:
    """What it adds before it gives up is never read."""
    try:
        derivation = Derivation.of(graph, loop)
        instances = [each for step in loop.steps for each in step.values()]
        last = max([*instances, *derivation.absorbed, *(each.node for each in derivation.results)])
        calls = {*instances, *derivation.absorbed}
        is_changed = any(storages(each) & graph.written_storages() for each in instances)
        if is_changed or not graph.can_delay_all(calls, last) or not can_move_readers(graph, instances, last, calls):
            return False
        end, lifter = last.next, Lifter(graph, loop)
        with graph.before(end):
            scan = derivation.scan(lifter)
            parts = [scan] if scan.repeats <= _MOST_REPEATS else [scan.with_only([each]) for each in scan.outputs]
            outputs: list[fx.Node] = []
            for part in parts:
                roles = Roles.of(part)
                if roles is None or not part.states or part.repeats > _MOST_REPEATS:
                    return False
                outputs += launch(graph, part, roles, _use(derivation), context)
            replaced = _replacements(graph, derivation, outputs, lifter)
    except (NoScan, NotLiftable):
        return False
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    restore_order(graph)
    graph.remove(*(old for old in replaced if not old._erased))
    return True


def _use(derivation: Derivation) -> Use:
    inside = (each for each in derivation.loop.body if each in derivation.known)
    calls = (
        each for each in sorted({*inside, *derivation.absorbed}) if not is_view(each) and not is_call(each, *CASTS)
    )
    return Use("fused_scan", f"Fuses a loop over time of {', '.join(dict.fromkeys(map(operation_of, calls)))}.")


def _replacements(
    graph: Graph, derivation: Derivation, outputs: list[fx.Node], lifter: Lifter
) -> dict[fx.Node, fx.Node]:
    loop = derivation.loop
    replaced: dict[fx.Node, fx.Node] = {}
    done: set[fx.Node] = set()
    for result, output in zip(derivation.results, outputs, strict=True):
        if result.role == "sequence":
            lifter.lifted[result.node] = output
        else:
            replaced[result.node if result.role == "tensor" else loop.steps[-1][result.node]] = output
        done.update([result.node] * (result.role == "sequence"))
    for node, uses in derivation.uses.items():
        if node in done or node in derivation.deferred:
            replaced |= _from_sequence(graph, loop, node, uses, lifter.lift(node))
    return replaced


def _from_sequence(graph: Graph, loop: Loop, node: fx.Node, uses: Uses, sequence: fx.Node) -> dict[fx.Node, fx.Node]:
    """A `stack` that holds a run of the steps takes them in one piece. Any other reader gets its own step."""
    steps = loop.steps[:: loop.direction]
    places = {step[node]: at for at, step in enumerate(steps) if node in step}
    inside = {each for step in steps for each in step.values()}
    readers = dict.fromkeys(user for each in places for user in each.users if user not in inside)
    replaced = {each: _joined(graph, each, places, sequence) for each in readers if is_call(each, aten.stack, aten.cat)}
    joined = {old: new for old, new in replaced.items() if new}
    for each, at in places.items():
        if any(user in readers and user not in joined for user in each.users):
            step = graph.call(aten.to.dtype, graph.call(aten.select.int, sequence, 0, at), value(each).dtype)
            joined[each] = graph.call(aten.clone.default, step, memory_format=torch.contiguous_format)
    return joined


def _joined(graph: Graph, stack: fx.Node, places: dict[fx.Node, int], sequence: fx.Node) -> fx.Node | None:
    parts = list(stack.args[0])
    own = [at for at, each in enumerate(parts) if each in places]
    run = [places.get(each, -2) for each in parts[own[0] : own[-1] + 1]]
    if sorted(run) != list(range(min(run), min(run) + len(run))) or run not in (sorted(run), sorted(run)[::-1]):
        return None
    with graph.before(stack):  # its other parts may be made after the loop
        return _stacked(graph, stack, own, run, sequence)


def _stacked(graph: Graph, stack: fx.Node, own: list[int], run: list[int], sequence: fx.Node) -> fx.Node:
    """Its `own` parts are this `run` of the sequence's steps."""
    parts, dim = list(stack.args[0]), arguments(stack)["dim"] % value(stack).dim()
    middle = graph.call(aten.narrow.default, sequence, 0, min(run), len(run))
    middle = middle if run[0] <= run[-1] else graph.call(aten.flip.default, middle, [0])
    middle = graph.call(aten.movedim.int, middle, 0, dim)
    others = [parts[: own[0]], parts[own[-1] + 1 :]]
    if is_call(stack, aten.cat):
        middle = graph.call(aten.flatten.using_ints, middle, dim, dim + 1)
    else:
        others = [[graph.call(aten.unsqueeze.default, each, dim) for each in side] for side in others]
    whole = graph.call(aten.cat.default, [*others[0], middle, *others[1]], dim) if any(others) else middle
    return graph.call(aten.contiguous.default, graph.call(aten.to.dtype, whole, value(stack).dtype))

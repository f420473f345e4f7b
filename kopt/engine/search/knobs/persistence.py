"""Tells a persistent kernel by the flow of data round its loops."""

from __future__ import annotations

import ast

from kopt.engine.search.knobs.kernels import assignments
from kopt.engine.search.knobs.syntax import File, last_name, names_in, parse

_MIXING = frozenset({"dot", "sum", "tanh", "sigmoid", "erf", "sin", "cos"})  # not `exp`, which online softmax uses


def is_persistent(source: str) -> bool:
    """Whether a kernel runs a time loop: one whose state feeds the computation of its own next value.

    A reduction carries state as well, but only folds new terms into it. So a loop counts when the old state passes
    through a product of matrices, a non-linear function or a sum over its elements on the way to the new one, or
    when the state is stored at every step, as in a scan.
    """
    file = parse(source)
    if file is None:
        return False
    loops = (node for kernel in file.kernels.values() for node in ast.walk(kernel))
    return any(
        _is_time_loop(file, loop) for loop in loops if isinstance(loop, ast.For | ast.While) and not _tiles(loop)
    )


def _is_time_loop(file: File, loop: ast.For | ast.While) -> bool:
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    steps = sorted(assignments(nodes), key=lambda step: (step[1].lineno, step[1].col_offset))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    stores = [call for call in calls if last_name(call) == "store" and len(call.args) > 1]
    if _steps_through_memory(calls, stores):
        return True
    stored = names_in(*(store.args[1] for store in stores))
    loaded = _reached_by_loads(steps)
    for state in {name for name, _ in steps}:
        mixed = {state: False}  # names computed from the old state, and whether it was mixed on the way
        for name, value in steps:
            flows = _flow(file, value, mixed)
            if flows:
                mixed[name] = any(flows)
            else:
                mixed.pop(name, None)
        if state in mixed and (mixed[state] or (state in stored and state in loaded)):
            return True
    return False


def _flow(file: File, node: ast.AST, mixed: dict[str, bool]) -> list[bool]:
    """For each use of the old state in an expression, whether it is mixed."""
    if isinstance(node, ast.Name):
        return [mixed[node.id]] if node.id in mixed else []
    if not isinstance(node, ast.Call):
        return [flow for child in ast.iter_child_nodes(node) for flow in _flow(file, child, mixed)]
    called = last_name(node)
    if called == "load":
        return []  # a pointer that advances is not state
    if called == "dot":
        accumulator = [*node.args[2:], *node.keywords]
        operands = [True for operand in node.args[:2] if _flow(file, operand, mixed)]
        return operands + [flow for term in accumulator for flow in _flow(file, term, mixed)]
    flows = [flow for child in ast.iter_child_nodes(node) for flow in _flow(file, child, mixed)]
    helper = file.kernels.get(called) if isinstance(node.func, ast.Name) else None
    activates = helper is not None and len(node.args) == 1
    return [True] if flows and (called in _MIXING or activates) else flows


def _reached_by_loads(steps: list[tuple[str, ast.expr]]) -> set[str]:
    reached: set[str] = set()
    for name, value in steps:
        if names_in(value) & reached or any(last_name(node) == "load" for node in ast.walk(value)):
            reached.add(name)
    return reached


def _steps_through_memory(calls: list[ast.Call], stores: list[ast.Call]) -> bool:
    """State too large for registers: each step multiplies what the last one stored, after a barrier."""
    called = {last_name(call) for call in calls}
    ordered = any(
        keyword.arg == "sem" and "relaxed" not in ast.dump(keyword) for call in calls for keyword in call.keywords
    )
    waits = ordered or bool(called & {"debug_barrier", "atomic_cas", "atomic_xchg"})
    return bool(stores) and waits and "load" in called and bool(called & {"dot", "sum"})


def _tiles(loop: ast.For | ast.While) -> bool:
    """A loop with a named step walks over tiles; time moves by one."""
    return isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and bool(names_in(*loop.iter.args[2:3]))

"""What a kernel's body says about its constants and its loops."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kopt.engine.knobs.space import Kind
from kopt.engine.knobs.syntax import File, bind, last_name, names_in, parse

_BLOCK_NAME = re.compile(r"BLOCK|BLK|TILE|CHUNK|^B_?[MNKSTDVXYRQ]$|^BS_|ROWS_PER|_PER_PROG", re.IGNORECASE)
_COUNT_NAME = re.compile(r"GROUP(_SIZE)?_?[MN]$|SWIZZLE|UNROLL|SPLIT|^N(UM)?_?(BLOCKS|TILES|CHUNKS)", re.IGNORECASE)
_SHAPE_MAKERS = ("arange", "zeros", "full", "make_block_ptr", "make_tensor_descriptor")
_RANGES = ("range", "static_range")


def kind_by_name(name: str) -> Kind | None:
    if name.lower() == "num_warps":
        return "warps"
    if name.lower().endswith("stages"):
        return "stages"
    if _COUNT_NAME.search(name):
        return "count"
    return "block" if _BLOCK_NAME.search(name) else None


@dataclass
class Usage:
    """The parts that names play in a kernel and in the functions that it calls."""

    shapes: set[str] = field(default_factory=set)  # the extent of a tile
    loop_steps: set[str] = field(default_factory=set)  # what a loop advances by, or divides its range by
    grid_steps: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # times a program id, by axis
    has_loop: bool = False
    has_dot: bool = False
    strides_grid: bool = False  # it reads the grid's size, so any grid covers the work


def usage_of(file: File, kernel: ast.FunctionDef, depth: int = 3) -> Usage:
    usage = Usage()
    nodes = [node for statement in kernel.body for node in ast.walk(statement)]
    assigned = dict(_assignments(nodes))
    axes = _program_axes(nodes)
    for node in nodes:
        if isinstance(node, ast.For | ast.While):
            usage.has_loop = True
            usage.loop_steps |= _loop_steps(node, assigned)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for factor, other in ((node.left, node.right), (node.right, node.left)):
                if isinstance(factor, ast.Name) and (found := _axes_in(other, axes)):
                    usage.grid_steps[factor.id] |= found
        elif isinstance(node, ast.Call):
            called = last_name(node)
            usage.has_dot |= called in ("dot", "dot_scaled")
            usage.strides_grid |= called == "num_programs"
            if called in _SHAPE_MAKERS:
                usage.shapes |= names_in(node)
            elif depth and isinstance(node.func, ast.Name) and called in file.kernels:
                _inherit(usage, usage_of(file, file.kernels[called], depth - 1), bind(node, file.kernels[called]))
    return usage


def _inherit(usage: Usage, inner: Usage, arguments: dict[str, ast.expr]) -> None:
    usage.has_loop |= inner.has_loop
    usage.has_dot |= inner.has_dot
    usage.strides_grid |= inner.strides_grid
    for parameter, argument in arguments.items():
        if isinstance(argument, ast.Name):
            if parameter in inner.shapes:
                usage.shapes.add(argument.id)
            if parameter in inner.loop_steps:
                usage.loop_steps.add(argument.id)
            if parameter in inner.grid_steps:
                usage.grid_steps[argument.id] |= inner.grid_steps[parameter]


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or node.value is None:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        pairs = [(target, node.value)]
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = list(zip(target.elts, node.value.elts, strict=False))
        for left, right in pairs:
            if not isinstance(left, ast.Subscript):
                yield from ((name, right) for name in sorted(names_in(left)))


def _program_axes(nodes: list[ast.AST]) -> dict[str, set[int]]:
    axes: dict[str, set[int]] = {}
    for name, value in _assignments(nodes):
        if found := _axes_in(value, axes):
            axes[name] = found
    return axes


def _axes_in(expression: ast.expr, axes: dict[str, set[int]]) -> set[int]:
    found: set[int] = set()
    for node in ast.walk(expression):
        if isinstance(node, ast.Name):
            found |= axes.get(node.id, set())
        elif isinstance(node, ast.Call) and last_name(node) == "program_id":
            axis = next(iter([*node.args, *(keyword.value for keyword in node.keywords)]), None)
            found.add(axis.value if isinstance(axis, ast.Constant) and isinstance(axis.value, int) else 0)
    return found


def divisor_of(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Div):
        return node.right
    if isinstance(node, ast.Call) and len(node.args) == 2 and re.search("cdiv|ceil_?div|div_?up", last_name(node)):
        return node.args[1]
    return None


def _loop_steps(loop: ast.For | ast.While, assigned: dict[str, ast.expr]) -> set[str]:
    if isinstance(loop, ast.While):
        tested = names_in(loop.test)
        return names_in(*(value for name, value in _assignments(list(ast.walk(loop))) if name in tested))
    if not isinstance(loop.iter, ast.Call) or last_name(loop.iter) not in _RANGES:
        return set()
    bounds = [*loop.iter.args, *(assigned[name] for name in names_in(loop.iter) if name in assigned)]
    divisors = [divisor for bound in bounds for node in ast.walk(bound) if (divisor := divisor_of(node))]
    return names_in(*loop.iter.args[2:], *divisors)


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
    return any(_is_time_loop(file, loop) for loop in loops if isinstance(loop, ast.For | ast.While))


_MIXING = frozenset({"dot", "sum", "tanh", "sigmoid", "exp", "exp2", "erf", "sin", "cos"})


def _is_time_loop(file: File, loop: ast.For | ast.While) -> bool:
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    steps = sorted(_assignments(nodes), key=lambda step: (step[1].lineno, step[1].col_offset))
    updated = {
        node.target.id for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    }
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    stores = [call for call in calls if last_name(call) == "store" and len(call.args) > 1]
    if _steps_through_memory(loop, calls, stores):
        return True
    stored = names_in(*(store.args[1] for store in stores))
    loaded = _reached_by_loads(steps)
    for state in {name for name, _ in steps}:
        mixed = {state: False}  # names computed from the old state, and whether it was mixed on the way
        for name, value in steps:
            flows = _flow(file, value, mixed)
            if name in updated and name in mixed:
                flows.append(mixed[name])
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


def _steps_through_memory(loop: ast.For | ast.While, calls: list[ast.Call], stores: list[ast.Call]) -> bool:
    """State too large for registers: each step multiplies what the last one stored, after a barrier."""
    called = {last_name(call) for call in calls}
    waits = any(name == "debug_barrier" or name.startswith("atomic_") for name in called)
    return bool(stores) and waits and "load" in called and bool(called & {"dot", "sum"}) and not _tiles_work(loop)


def _tiles_work(loop: ast.For | ast.While) -> bool:
    """A loop with a step walks over tiles; time advances by one."""
    return isinstance(loop, ast.For) and isinstance(loop.iter, ast.Call) and len(loop.iter.args) > 2

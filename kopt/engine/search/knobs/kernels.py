"""What a kernel's body says about its constants."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from kopt.engine.search.knobs.space import Kind
from kopt.engine.search.knobs.syntax import File, bind, last_name, names_in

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
    assigned = dict(assignments(nodes))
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
            usage.has_dot |= called in ("dot", "dot_scaled", "warp_specialize")  # the last hides its functions' dots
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


def assignments(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or node.value is None:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        pairs = [(target, node.value)]
        if isinstance(node, ast.AugAssign):
            pairs = [(target, ast.copy_location(ast.BinOp(target, node.op, node.value), node))]
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = list(zip(target.elts, node.value.elts, strict=False))
        for left, right in pairs:
            if not isinstance(left, ast.Subscript):
                yield from ((name, right) for name in sorted(names_in(left)))


def _program_axes(nodes: list[ast.AST]) -> dict[str, set[int]]:
    axes: dict[str, set[int]] = {}
    for name, value in assignments(nodes):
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
        return names_in(*(value for name, value in assignments(list(ast.walk(loop))) if name in tested))
    if not isinstance(loop.iter, ast.Call) or last_name(loop.iter) not in _RANGES:
        return set()
    bounds = list(loop.iter.args)
    for _ in range(3):  # through the variables that count tiles
        bounds += [assigned[name] for name in names_in(*bounds) if name in assigned]
    divisors = [divisor for bound in bounds for node in ast.walk(bound) if (divisor := divisor_of(node))]
    return names_in(*loop.iter.args[2:], *divisors)

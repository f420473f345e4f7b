"""One of Inductor's kernels, read from its source and written as an ordinary `@triton.jit` function."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime import hints, triton_heuristics

from kopt.synth.codegen.program import Program
from kopt.synth.codegen.sizes import emit_size, emit_tuple, symbols_in
from kopt.synth.graph.sizes import Size, always, depends_on_data, is_fixed, largest, typical
from kopt.synth.inductor.helpers import inline_helpers
from kopt.synth.inductor.inductor import NotLiftable

Knobs = dict[str, int]

_KINDS = ("pointwise", "reduction", "persistent_reduction", "split_scan")
_GRIDS = {"Grid1D": "x", "Grid2D": "xy", "Grid3D": "xyz", "Grid2DWithYZOverflow": "xy", "SplitScanGrid": ""}


@dataclass
class Axis:
    """One of the ranges that a kernel tiles: x, y and z over the grid, r0_ and r1_ in a reduction."""

    size: int  # in a typical call
    knob: str | None  # None where the block is fixed in the kernel's body
    fixed_block: int = 1
    masked: bool = True
    free: Size | None = None  # the size, where it differs between calls
    parameter: str = ""  # that is given it, where it depends on the data

    @property
    def extent(self) -> Size:
        return self.size if self.free is None else self.free

    @property
    def largest(self) -> int:
        if self.free is None:
            return self.size
        return 2**31 if depends_on_data(self.free) else largest(self.free)

    def is_multiple_of(self, block: int) -> bool:
        return self.size % block == 0 if self.free is None else always(self.free % block == 0)


@dataclass
class Kernel:
    name: str
    kind: str  # the name of Inductor's heuristic
    function: ast.FunctionDef
    axes: dict[str, Axis]
    grid_type: str
    passed: list[str]  # the parameters that a launch gives by position, but for the free symbols
    symbols: tuple[str, ...] = ()  # which come next
    reduction_hint: str = ""
    suggested: list[Knobs] = field(default_factory=list)  # what Inductor's autotuner would try
    options: dict[str, Any] = field(default_factory=dict)  # of the launch, and not to be tuned
    knobs: Knobs = field(default_factory=dict)
    choices: dict[str, tuple[int, ...]] = field(default_factory=dict)
    presets: list[Knobs] = field(default_factory=list)

    @property
    def table(self) -> str:
        return f"{self.name.upper()}_KNOBS"

    @property
    def body(self) -> str:
        return "\n".join(ast.unparse(each) for each in self.function.body if not _is_docstring(each))

    def grid(self, program: Program, given: Mapping[str, str] | None = None) -> str:
        """`given` has the text of the sizes that depend on the data."""

        def size(prefix: str) -> str:
            axis = self.axes[prefix]
            return (given or {})[axis.parameter] if axis.parameter else emit_size(axis.extent)

        def blocks(prefix: str) -> str:
            axis = self.axes[prefix]
            if axis.knob is None and axis.free is None:
                return str(-(-axis.size // axis.fixed_block))
            block = f'{self.table}["{axis.knob}"]' if axis.knob else axis.fixed_block
            return f"{program.support('_blocks')}({size(prefix)}, {block})"

        if self.grid_type == "SplitScanGrid":
            return f"({blocks('r0_')}, {size('x')})"
        counts = [blocks(prefix) for prefix in _GRIDS[self.grid_type]]
        if self.grid_type == "Grid2DWithYZOverflow":
            return f"{program.support('_folded')}({', '.join(counts)})"
        return emit_tuple(counts)

    def __str__(self) -> str:
        """Always the same number of lines: a kernel's line number is part of its key in Triton's cache."""
        tables = {"KNOBS": self.knobs, "CHOICES": self.choices, "PRESETS": self.presets}
        lines = [f"{self.name.upper()}_{kind} = {table!r}".replace("'", '"') for kind, table in tables.items()]
        return "\n".join([*lines, "", "", ast.unparse(self.function)])


class Source:
    """A kernel as Inductor wrote it."""

    def __init__(self, text: str) -> None:
        self.text = text
        function = self._functions()[-1]
        self.parameters = [each.arg for each in function.args.args if each.annotation is None]

    def _functions(self) -> list[ast.FunctionDef]:
        return [each for each in ast.parse(self.text).body if isinstance(each, ast.FunctionDef)]

    def read(self, sizes: Mapping[str, Size], program: Program, device: torch.device, *, is_wide: bool) -> Kernel:
        """The kernel for these values of its size parameters. It still needs its name, and its blocks.

        It works them out itself from the free symbols, so that Triton sees what divides them, and compiles only once.
        """
        *helpers, function = self._functions()
        decorator: Any = function.decorator_list[0]
        kind = ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2]
        if kind not in _KINDS:
            raise NotLiftable(f"Inductor wrote a {kind} kernel")
        scope = {**vars(hints), "__file__": None}
        given = {each.arg: eval(ast.unparse(each.value), scope) for each in decorator.keywords}
        grid_type = given["inductor_meta"]["grid_type"]
        if grid_type not in _GRIDS:
            raise NotLiftable(f"Inductor launches a kernel on a {grid_type}")

        known = {name: size for name, size in sizes.items() if _has_formula(size)}
        axes = _read_axes(function, sizes, known)
        passed = [name for name in self.parameters if name not in known]
        symbols = symbols_in(*known.values())
        is_wide |= any(given["triton_meta"]["signature"].get(f"{prefix}numel") == "i64" for prefix in axes)
        lines = [f"{symbol} = {symbol}.to(tl.int64)" for symbol in symbols if is_wide]
        lines += [f"{name} = {emit_size(size)}" for name, size in known.items() if name not in _assignments(function)]
        function.body[:0] = ast.parse("\n".join(lines)).body
        knobs = [each for each in function.args.args if each.annotation is not None]
        function.args.args = [*map(ast.arg, [*passed, *symbols]), *knobs]
        varying = [*(name for name in passed if name in sizes), *symbols]
        jit = f"triton.jit(do_not_specialize={varying})" if varying else "triton.jit"
        function.decorator_list = [ast.parse(jit, mode="eval").body]
        _drop_unused_assignments(function)
        inline_helpers(function, helpers, program)

        kernel = Kernel("", kind, function, axes, grid_type, passed, symbols)
        kernel.reduction_hint = getattr(given.get("reduction_hint"), "name", "")
        if "device_assert" in self.text:  # an index out of range stays an error, as it is in the reference
            kernel.options |= {"debug": True, "sanitize_overflow": False}
        if device.type == "cuda":
            kernel.suggested = _suggestions(kind, given, [axis.knob for axis in axes.values()])
            if not given["triton_meta"].get("enable_fp_fusion", True):
                kernel.options["enable_fp_fusion"] = False
        return kernel


def _has_formula(size: Size) -> bool:
    """Whether a kernel can work it out from the free symbols."""
    return is_fixed(size) or (not depends_on_data(size) and "math." not in emit_size(size))


def _assignments(function: ast.FunctionDef) -> dict[str, ast.expr]:
    statements = (each for each in ast.walk(function) if isinstance(each, ast.Assign | ast.AnnAssign))
    return {
        ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target): each.value
        for each in statements
        if each.value
    }


def _read_axes(function: ast.FunctionDef, sizes: Mapping[str, Size], known: Mapping[str, Size]) -> dict[str, Axis]:
    parameters, assigned = [each.arg for each in function.args.args], _assignments(function)
    axes = {}
    for name in (name for name in parameters if name.endswith("numel")):
        prefix, size = name.removesuffix("numel"), sizes[name]
        block = f"{prefix.upper()}BLOCK"
        axes[prefix] = Axis(
            size=max(typical(size), 1),
            knob=block if block in parameters else None,
            fixed_block=ast.literal_eval(assigned[block]) if block in assigned else 1,
            masked=isinstance(assigned.get(f"{prefix}mask"), ast.Compare),
            free=None if is_fixed(size) else size,
            parameter="" if name in known else name,
        )
    return axes


def _suggestions(kind: str, given: dict[str, Any], knobs: list[str | None]) -> list[Knobs]:
    """Runs Inductor's heuristic, up to where it would build an autotuner."""
    with mock.patch.object(triton_heuristics, "cached_autotune", lambda _, configs, *rest, **named: configs):
        configs = getattr(triton_heuristics, kind)(**given)
    return [
        {**{knob: each.kwargs.get(knob, 1) for knob in knobs if knob}, "num_warps": each.num_warps} for each in configs
    ]


def _drop_unused_assignments(function: ast.FunctionDef) -> None:
    """Inductor defines aliases and masks that it may not need."""

    def is_unused(statement: ast.stmt) -> bool:
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            return False
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        calls = {ast.unparse(each.func) for each in ast.walk(statement) if isinstance(each, ast.Call)}
        return isinstance(target, ast.Name) and target.id not in read and calls <= {"tl.full", "tl.arange"}

    changed = True
    while changed:
        changed = False
        read = {each.id for each in ast.walk(function) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        for block in ast.walk(function):
            if isinstance(block, ast.FunctionDef | ast.For):
                kept = [statement for statement in block.body if not is_unused(statement)] or block.body
                changed |= len(kept) < len(block.body)
                block.body = kept


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)

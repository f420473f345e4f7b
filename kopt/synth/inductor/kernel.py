"""One of Inductor's kernels, read from its source and written as an ordinary `@triton.jit` function."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._inductor.runtime import hints, triton_heuristics

from kopt.synth.codegen.program import Program
from kopt.synth.inductor.helpers import inline_helpers
from kopt.synth.inductor.inductor import NotLiftable

Knobs = dict[str, int]

_KINDS = {"pointwise": "map", "reduction": "reduce", "persistent_reduction": "reduce", "split_scan": "scan"}
_GRIDS = {"Grid1D": "x", "Grid2D": "xy", "Grid3D": "xyz", "Grid2DWithYZOverflow": "xy", "SplitScanGrid": ""}
_NOISE = re.compile(r"^triton_[a-z]{3}_(fused)?|_\d+$|_(native|legit|functional|no_training|copy|unsafe|to)(?=_)")


@dataclass
class Axis:
    """One of the ranges that a kernel tiles: x, y and z over the grid, r0_ and r1_ in a reduction."""

    size: int
    knob: str | None  # None where the block is fixed in the kernel's body
    fixed_block: int = 1
    masked: bool = True


@dataclass
class Kernel:
    name: str
    kind: str  # the name of Inductor's heuristic
    function: ast.FunctionDef
    axes: dict[str, Axis]
    grid_type: str
    kept: list[bool]  # for each argument of Inductor's launch
    reduction_hint: str = ""
    suggested: list[Knobs] = field(default_factory=list)  # what Inductor's autotuner would try
    options: dict[str, Any] = field(default_factory=dict)  # of the launch, and not to be tuned
    knobs: Knobs = field(default_factory=dict)
    choices: dict[str, tuple[int, ...]] = field(default_factory=dict)
    presets: list[Knobs] = field(default_factory=list)
    launches: int = 0
    time_ms: float | None = None  # of one launch, where it was tuned
    buffers: list[tuple[int, torch.dtype]] | None = None  # the elements behind each argument, where all are known

    @property
    def table(self) -> str:
        return f"{self.name.upper()}_KNOBS"

    @property
    def body(self) -> str:
        return "\n".join(map(ast.unparse, self.function.body))

    def grid(self, program: Program) -> str:
        def blocks(prefix: str) -> str:
            axis = self.axes[prefix]
            if axis.knob is None:
                return str(-(-axis.size // axis.fixed_block))
            return f'{program.support("_blocks")}({axis.size}, {self.table}["{axis.knob}"])'

        if self.grid_type == "SplitScanGrid":
            return f"({blocks('r0_')}, {self.axes['x'].size})"
        counts = [blocks(prefix) for prefix in _GRIDS[self.grid_type]]
        if self.grid_type == "Grid2DWithYZOverflow":
            return f"{program.support('_folded')}({', '.join(counts)})"
        return f"({', '.join(counts)}{',' * (len(counts) == 1)})"

    def __str__(self) -> str:
        """Always the same number of lines: a kernel's line number is part of its key in Triton's cache."""
        tables = {"KNOBS": self.knobs, "CHOICES": self.choices, "PRESETS": self.presets}
        lines = [f"{self.name.upper()}_{kind} = {table!r}".replace("'", '"') for kind, table in tables.items()]
        return "\n".join([*lines, "", "", ast.unparse(self.function)])


def read_kernel(source: str, program: Program, device: torch.device) -> Kernel:
    *helpers, function = (each for each in ast.parse(source).body if isinstance(each, ast.FunctionDef))
    decorator: Any = function.decorator_list[0]
    kind = ast.unparse(getattr(decorator, "func", decorator)).rpartition(".")[2]
    if kind not in _KINDS:
        raise NotLiftable(f"Inductor wrote a {kind} kernel")
    scope = {**vars(hints), "__file__": None}
    given = {each.arg: eval(ast.unparse(each.value), scope) for each in decorator.keywords}
    grid_type = given["inductor_meta"]["grid_type"]
    if grid_type not in _GRIDS:
        raise NotLiftable(f"Inductor launches a kernel on a {grid_type}")

    axes = _read_axes(function)
    knobs = [axis.knob for axis in axes.values()]
    passed = [each.arg for each in function.args.args if each.arg not in knobs]
    sizes = {f"{prefix}numel" for prefix in axes}  # the body assigns them again, as literals
    function.args.args = [each for each in function.args.args if each.arg not in sizes]
    words = dict.fromkeys(filter(None, _NOISE.sub("", function.name).split("_")))
    function.name = program.name("_".join([_KINDS[kind], *list(words)[:5]]).lower())
    function.decorator_list = function.decorator_list[1:]
    _drop_unused_assignments(function)
    inline_helpers(function, helpers, program)

    kernel = Kernel(function.name, kind, function, axes, grid_type, [name not in sizes for name in passed])
    kernel.reduction_hint = getattr(given.get("reduction_hint"), "name", "")
    if "device_assert" in source:  # an index out of range stays an error, as it is in the reference
        kernel.options |= {"debug": True, "sanitize_overflow": False}
    if device.type == "cuda":
        kernel.suggested = _suggestions(kind, given, knobs)
        if not given["triton_meta"].get("enable_fp_fusion", True):
            kernel.options["enable_fp_fusion"] = False
    return kernel


def _read_axes(function: ast.FunctionDef) -> dict[str, Axis]:
    parameters = [each.arg for each in function.args.args]
    assigned: dict[str, ast.expr] = {}
    for each in ast.walk(function):
        if isinstance(each, ast.Assign | ast.AnnAssign) and each.value:
            assigned[ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target)] = each.value
    axes = {}
    for prefix in (name.removesuffix("numel") for name in parameters if name.endswith("numel")):
        size, block = assigned.get(f"{prefix}numel"), f"{prefix.upper()}BLOCK"
        if not isinstance(size, ast.Constant):
            raise NotLiftable("a kernel's size depends on the data")
        mask = assigned.get(f"{prefix}mask")
        axes[prefix] = Axis(
            size=ast.literal_eval(size),
            knob=block if block in parameters else None,
            fixed_block=ast.literal_eval(assigned[block]) if block in assigned else 1,
            masked=isinstance(mask, ast.Compare),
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

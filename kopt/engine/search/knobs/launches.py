"""Knobs that a file does not list: the literals that reach a launch's block sizes and options."""

from __future__ import annotations

import ast
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from kopt.engine.search.knobs.kernels import Usage, divisor_of, kind_by_name, usage_of
from kopt.engine.search.knobs.space import Hole, Kind, Knob, LiteralHole, OptionHole
from kopt.engine.search.knobs.syntax import File, Launch, bind, defaults_of, entries_of, last_name, names_in
from kopt.engine.search.knobs.tables import TRITON_DEFAULTS, Findings

_SIZE_NAME = re.compile(r"DIM|HEAD|HIDDEN|FEAT|CHANNEL|GROUP|SEQ|KERNEL|POOL|WINDOW|^[A-Z]$", re.IGNORECASE)


@dataclass
class _Use:
    """One constant of one launch, and the literals that must change with it."""

    knob: Knob
    literals: dict[ast.Constant, int]  # each with its offset from the knob's value


@dataclass
class _Division:
    """A division on the way to a grid."""

    axis: int | None
    dividend: str
    literals: list[ast.Constant]  # what the divisor may be
    node: ast.AST
    rounds_up: bool


@dataclass
class _Grid:
    reads: set[object] = field(default_factory=set)  # literals, and the keys that it takes from `meta`
    divisions: list[_Division] = field(default_factory=list)


def find_in_launches(file: File, found: Findings) -> None:
    uses: list[_Use] = []
    fixed: set[ast.Constant] = set()  # literals that some kernel takes as a true size
    count: Counter[str] = Counter()
    for launch in file.launches:
        name = launch.kernel.name
        if name in found.covered:
            continue
        count[name] += 1
        site = name if count[name] == 1 else f"{name}#{count[name]}"
        usage = usage_of(file, launch.kernel)
        arguments, complete = _arguments(file, launch)
        uses += _constant_uses(file, launch, site, usage, arguments, fixed)
        for option, default in TRITON_DEFAULTS.items():
            kind: Kind = "warps" if option == "num_warps" else "stages"
            matters = kind == "warps" or usage.has_loop
            knob = Knob(site, option, kind, default, (name,), (), usage.has_dot, matters)
            if option in arguments:
                uses += _uses_of(knob, _literals(file, arguments[option]))
            elif complete and (kind == "warps" or (usage.has_loop and usage.has_dot)):
                end = _end_of_arguments(file, launch.call)
                found.knobs.append(knob)
                found.holes.append(OptionHole((end, end), knob))
    taken = [hole.span for hole in found.holes]
    for use in _merge(uses):
        spans = [file.span(literal) for literal in use.literals]
        overlaps = any(start <= at < end for at, _ in spans for start, end in taken)
        if not overlaps and not fixed & use.literals.keys():
            found.knobs.append(use.knob)
            found.holes += [_hole(file, use, literal) for literal in use.literals]


def _literals(file: File, node: ast.AST) -> list[ast.Constant]:
    literals = [origin for origin in file.origins(node) if isinstance(origin, ast.Constant)]
    return [literal for literal in literals if type(literal.value) is int and literal.value > 0]


def _value(literal: ast.Constant) -> int:
    assert isinstance(literal.value, int)
    return literal.value


def _uses_of(knob: Knob, literals: list[ast.Constant]) -> list[_Use]:
    """A value that differs by branch is a knob in each."""
    sites = [knob.site, *(f"{knob.site}/{number}" for number in range(2, len(literals) + 1))]
    pairs = zip(sites, literals, strict=False)
    return [_Use(replace(knob, site=site, initial=_value(literal)), {literal: 0}) for site, literal in pairs]


def _arguments(file: File, launch: Launch) -> tuple[dict[str, ast.expr], bool]:
    """A launch's arguments by name, and whether an option can be added with no risk of giving it twice."""
    arguments = defaults_of(launch.kernel) | bind(launch.call, launch.kernel)
    spread = [keyword.value for keyword in launch.call.keywords if keyword.arg is None]
    tables = [entries_of(origin) for value in spread for origin in file.origins(value)]
    for table in tables:
        arguments |= table or {}
    decorators = "".join(map(file.text, launch.kernel.decorator_list))
    has_arguments = bool(launch.call.args or launch.call.keywords)
    return arguments, has_arguments and None not in tables and "num_" not in decorators


def _constants(file: File, launch: Launch, arguments: dict[str, ast.expr]) -> dict[str, list[ast.Constant]]:
    """The compile-time names that a kernel sees, with the literals behind each."""
    kernel = launch.kernel
    parameters = [node for node in ast.walk(kernel.args) if isinstance(node, ast.arg)]
    sources: dict[str, ast.AST] = {name: ast.Name(name) for name in sorted(names_in(*kernel.body))}
    for node in ast.walk(kernel):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            sources.pop(node.id, None)
    for node in kernel.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Constant):
            sources[last_name(node.target)] = node.value
    for parameter in parameters:
        sources.pop(parameter.arg, None)
        if parameter.annotation and "constexpr" in file.text(parameter.annotation) and parameter.arg in arguments:
            sources[parameter.arg] = arguments[parameter.arg]
    return {name: literals for name, node in sources.items() if (literals := _literals(file, node))}


def _constant_uses(
    file: File, launch: Launch, site: str, usage: Usage, arguments: dict[str, ast.expr], fixed: set[ast.Constant]
) -> list[_Use]:
    constants = _constants(file, launch, arguments)
    grid = _read_grid(file, launch.grid)
    for argument in arguments.values():  # a count of tiles, or a buffer with a place for each
        grid.divisions += [replace(each, axis=None) for each in _read_grid(file, argument).divisions if each.rounds_up]
    own = {literal for literals in constants.values() for literal in literals}
    repeats: dict[str, dict[ast.Constant, int]] = {name: {} for name in constants}
    rounded = {name for name in constants if name in grid.reads}
    for division in grid.divisions:
        for literal in division.literals:
            owners = [name for name in constants if literal in constants[name]]
            for name in owners if literal in own else _repeaters(division, literal, constants, usage):
                repeats[name] |= {literal: 0} | _rounding_terms(division.node, _value(literal))
                if division.rounds_up:
                    rounded.add(name)
    uses = []
    for name, literals in constants.items():
        if name in TRITON_DEFAULTS:
            continue
        in_grid = name in grid.reads or bool(repeats[name]) or not grid.reads.isdisjoint(literals)
        kind = _kind(name, usage, in_grid, name in rounded)
        if kind is None:
            # A later kernel may gather a tiled kernel's parts, and take their size without stepping by it.
            fixed.update(literals if kind_by_name(name) is None or name in usage.grid_steps else ())
            continue
        knob = Knob(site, name, kind, 0, (launch.kernel.name,), (), usage.has_dot)
        for use in _uses_of(knob, literals):
            for literal, offset in repeats[name].items():
                if _value(literal) - offset == use.knob.initial and (literal not in own or len(literals) == 1):
                    use.literals[literal] = offset
            uses.append(use)
    return uses


def _kind(name: str, usage: Usage, in_grid: bool, rounded: bool) -> Kind | None:
    """A size is tunable only if a loop or the grid makes up for a change in it."""
    kind = kind_by_name(name)
    loops = name in usage.loop_steps
    if kind is None:
        is_tile = name in usage.shapes and (loops or rounded) and not _SIZE_NAME.search(name)
        return "block" if is_tile else None
    if kind == "block":
        return "block" if loops or in_grid or (usage.strides_grid and name in usage.grid_steps) else None
    if kind == "count" and not re.search("GROUP|SWIZZLE|UNROLL", name, re.IGNORECASE):
        return "count" if in_grid else None
    return kind


def _read_grid(file: File, expression: ast.expr) -> _Grid:
    grid = _Grid()
    shapes = [origin.body if isinstance(origin, ast.Lambda) else origin for origin in file.origins(expression)]
    axes: list[tuple[int | None, ast.AST]] = [(None, expression)]
    if len(shapes) == 1 and isinstance(shapes[0], ast.Tuple | ast.List):
        axes = list(enumerate(shapes[0].elts))
    for axis, extent in axes:
        for node in file.closure(extent):
            if isinstance(node, ast.Constant):
                grid.reads.add(node.value if isinstance(node.value, str) else node)
            elif (divisor := divisor_of(node)) is not None:
                dividend = node.left if isinstance(node, ast.BinOp) else getattr(node, "args", [node])[0]
                rounds_up = not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv))
                rounds_up |= isinstance(dividend, ast.BinOp | ast.UnaryOp) and not isinstance(dividend.op, ast.Mult)
                literals = _literals(file, divisor)
                grid.divisions.append(_Division(axis, last_name(dividend), literals, node, rounds_up))
    return grid


def _repeaters(
    division: _Division, literal: ast.Constant, constants: dict[str, list[ast.Constant]], usage: Usage
) -> list[str]:
    """The constants whose value a grid spells out again. Where it cannot be told which, they all move together."""
    names = [name for name, literals in constants.items() if literal.value in [other.value for other in literals]]
    names = [name for name in names if name in usage.grid_steps]
    for narrowed in (
        [name for name in names if usage.grid_steps[name] == {division.axis}],
        [name for name in names if division.dividend and name.upper().endswith(division.dividend.upper())],
        [name for name in names if kind_by_name(name) == "block"],
    ):
        names = [name for name in narrowed if name in names] or names
    return names


def _rounding_terms(division: ast.AST, value: int) -> dict[ast.Constant, int]:
    """The 255 of `(n + 255) // 256`, or the first 256 of `(n + 256 - 1) // 256`."""
    terms = {}
    term = division.left if isinstance(division, ast.BinOp) else None
    while isinstance(term, ast.BinOp) and isinstance(term.op, ast.Add | ast.Sub):
        literal = term.right
        if isinstance(term.op, ast.Add) and isinstance(literal, ast.Constant) and literal.value in (value, value - 1):
            terms[literal] = 0 if literal.value == value else -1
        term = term.left
    return terms


def _merge(uses: list[_Use]) -> list[_Use]:
    """Uses that share a literal are one knob."""
    merged: list[_Use] = []
    for use in uses:
        sharing = [other for other in merged if not other.literals.keys().isdisjoint(use.literals)]
        merged = [other for other in merged if all(other is not shared for shared in sharing)]
        group = [*sharing, use]
        knob = replace(
            group[0].knob,
            kernels=tuple(sorted({kernel for member in group for kernel in member.knob.kernels})),
            feeds_dot=any(member.knob.feeds_dot for member in group),
            matters=any(member.knob.matters for member in group),
        )
        merged.append(_Use(knob, {key: offset for member in group for key, offset in member.literals.items()}))
    return merged


def _hole(file: File, use: _Use, literal: ast.Constant) -> Hole:
    start, end = file.span(literal)
    lead = f", {use.knob.name}="
    if use.knob.name in TRITON_DEFAULTS and file.source.endswith(lead, 0, start) and file.text(literal).isdecimal():
        return OptionHole((start - len(lead), end), use.knob)
    return LiteralHole((start, end), use.knob, file.text(literal), use.literals[literal])


def _end_of_arguments(file: File, call: ast.Call) -> int:
    """Just after the last argument, and after any brackets around it."""
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    end = max(file.span(argument)[1] for argument in arguments)
    rest = re.sub(r"#[^\r\n]*", lambda comment: " " * len(comment[0]), file.source[end : file.span(call)[1] - 1])
    return end + rest.rfind(")") + 1

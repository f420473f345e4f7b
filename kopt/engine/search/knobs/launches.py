"""Knobs that a file does not list: the literals that reach a launch's block sizes and options."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kopt.engine.search.knobs.arguments import arguments_of
from kopt.engine.search.knobs.hints import Hints
from kopt.engine.search.knobs.kernels import Usage, divisor_of, kind_by_name, usage_of
from kopt.engine.search.knobs.space import BoundHole, Hole, Kind, Knob, LiteralHole, OptionHole
from kopt.engine.search.knobs.syntax import File, Launch, bind, last_name, names_in
from kopt.engine.search.knobs.tables import TRITON_DEFAULTS, Findings
from kopt.records.calls import SeenLaunch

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


@dataclass
class _Site:
    """One launch, and all that could be tuned in it."""

    name: str
    launch: Launch
    uses: list[_Use] = field(default_factory=list)
    absent: list[Knob] = field(default_factory=list)  # options that it leaves to Triton
    computed: dict[Knob, ast.expr] = field(default_factory=dict)  # those that could be bounded as they are passed

    def ids_of(self, name: str) -> set[str]:
        return {use.knob.id for use in self.uses if use.knob.name == name}


def find_in_launches(file: File, found: Findings, hints: Hints) -> None:
    fixed: set[ast.Constant] = set()  # literals that some kernel takes as a true size
    sites = _sites(file, found, fixed)
    bounded = set()
    for site in sites:
        end = _end_of_arguments(file, site.launch.call) if site.absent else 0
        found.knobs += site.absent
        found.holes += [OptionHole((end, end), knob) for knob in site.absent]
        for knob, argument in site.computed.items():
            if (usual := hints.get(knob.id)) and file.span(argument) not in [hole.span for hole in found.holes]:
                inner = _within_bound(argument)
                found.bounded |= {argument: inner} if inner else {}
                found.knobs.append(knob := replace(knob, initial=usual))
                found.holes.append(BoundHole(file.span(argument), knob, file.text(inner or argument)))
                bounded.add((site.name, knob.name))
    uses = [use for site in sites for use in site.uses if (site.name, use.knob.name) not in bounded]
    taken = [hole.span for hole in found.holes]
    for use in _merge([use for use in uses if hints.get(use.knob.id, 0) is not None]):
        spans = [file.span(literal) for literal in use.literals]
        overlaps = any(start <= at < end for at, _ in spans for start, end in taken)
        if not overlaps and not fixed & use.literals.keys():
            found.knobs.append(use.knob)
            found.holes += [_hole(file, use, literal) for literal in use.literals]


def hints_for(file: File, found: Findings, seen: Sequence[SeenLaunch]) -> Hints:
    """A literal is a knob only if some launch had its value. Where none had, the value that it did have is one."""
    launched = {each.kernel for each in seen}
    listed = [knob for knob in found.knobs if found.covered.intersection(knob.kernels)]
    hints: dict[str, int | None] = {knob.id: None for knob in listed if launched.isdisjoint(knob.kernels)}
    for site in _sites(file, found, set()):
        launch = site.launch
        lines = (0, *range(launch.call.lineno, (launch.call.end_lineno or 0) + 1))
        own = [
            each for each in seen if each.kernel in launch.kernel_names and (each.line in lines or not launch.is_direct)
        ]
        live = set()
        for knob in (*site.absent, *(use.knob for use in site.uses)):
            if own and (
                knob in site.absent or any(each.constants.get(knob.name) in (None, knob.initial) for each in own)
            ):
                live.add(knob.name)
            else:
                hints[knob.id] = None
        for knob, argument in site.computed.items():
            if knob.name in live or not own or own[0].constants.get(knob.name, 0) < 1:
                continue
            hints = {key: value for key, value in hints.items() if key not in site.ids_of(knob.name)}
            if not _within_bound(argument):  # or else its own cap serves, though this call stays below it
                hints[knob.id] = own[0].constants[knob.name]
    return hints


def _sites(file: File, found: Findings, fixed: set[ast.Constant]) -> list[_Site]:
    sites = []
    count: Counter[str] = Counter()
    can_bound = not any(file.globals_named(name) for name in ("min", "max"))
    for launch in file.launches:
        name = launch.kernel.name
        if name in found.covered:
            continue
        count[name] += 1
        sites.append(site := _Site(name if count[name] == 1 else f"{name}#{count[name]}", launch))
        usage = usage_of(file, launch.kernel)
        arguments, complete = arguments_of(file, launch)
        site.uses += _constant_uses(file, launch, site.name, usage, arguments, fixed)
        knobs = [
            Knob(site.name, size, "block", 0, launch.kernel_names, (), usage.has_dot)
            for size in _free_sizes(file, launch, usage)
        ]
        for option, default in TRITON_DEFAULTS.items():
            kind: Kind = "warps" if option == "num_warps" else "stages"
            matters = kind == "warps" or usage.has_loop
            knobs.append(
                knob := Knob(site.name, option, kind, default, launch.kernel_names, (), usage.has_dot, matters)
            )
            if option in arguments:
                site.uses += _uses_of(knob, _literals(file, arguments[option]))
            elif complete and (kind == "warps" or (usage.has_loop and usage.has_dot)):
                site.absent.append(knob)
        for knob in knobs if can_bound else ():
            argument = arguments.get(knob.name)
            if hasattr(argument, "lineno") and argument and not isinstance(argument, ast.Constant):
                site.computed[knob] = argument
    return sites


def _free_sizes(file: File, launch: Launch, usage: Usage) -> list[str]:
    """The block sizes that can change at the launch itself, since nothing else on the host was computed from them."""
    from_meta = _read_grid(file, launch.grid).reads
    sizes = [parameter.arg for parameter in launch.kernel.args.args if _is_constexpr(file, parameter)]
    sizes = [name for name in sizes if name in from_meta or (name in usage.loop_steps and name not in usage.grid_steps)]
    return [name for name in sizes if _kind(name, usage, name in from_meta, name in from_meta) == "block"]


def _is_constexpr(file: File, node: ast.arg) -> bool:
    return node.annotation is not None and "constexpr" in file.text(node.annotation)


def _within_bound(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Name("min" | "max"), [inner, ast.Constant(int())], []):
            return inner
    return None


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
        if _is_constexpr(file, parameter) and parameter.arg in arguments:
            sources[parameter.arg] = arguments[parameter.arg]
    return {name: literals for name, node in sources.items() if (literals := _literals(file, node))}


def _constant_uses(
    file: File, launch: Launch, site: str, usage: Usage, arguments: dict[str, ast.expr], fixed: set[ast.Constant]
) -> list[_Use]:
    constants = _constants(file, launch, arguments)
    grid = _read_grid(file, launch.grid)
    for again in (_read_grid(file, call.func.slice) for call in launch.reruns if isinstance(call.func, ast.Subscript)):
        grid.reads |= again.reads
        grid.divisions += again.divisions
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
        knob = Knob(site, name, kind, 0, launch.kernel_names, (), usage.has_dot)
        passed_again = (bind(call, launch.kernel).get(name) for call in launch.reruns)
        repeats[name] |= {literal: 0 for node in passed_again if node for literal in _literals(file, node)}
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
    """The constants whose value a grid repeats. Where it cannot be told which, they all move together."""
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

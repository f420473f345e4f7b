"""Knobs that a file lists itself: `_KNOBS` tables and autotune configurations."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from kopt.engine.search.knobs.kernels import kind_by_name, usage_of
from kopt.engine.search.knobs.space import ConfigsHole, Hole, Knob, LiteralHole, Value
from kopt.engine.search.knobs.syntax import File, entries_of, last_name, names_in

TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}
_MOST_CONFIGS = 512


@dataclass
class Findings:
    knobs: list[Knob] = field(default_factory=list)
    holes: list[Hole] = field(default_factory=list)
    presets: dict[str, list[dict[str, Value]]] = field(default_factory=dict)
    covered: set[str] = field(default_factory=set)  # kernels whose launches are not to be searched further
    bounded: dict[ast.AST, ast.expr] = field(default_factory=dict)  # for each `min(x, 64)` that is a knob, its `x`


def _is_value(value: object) -> bool:
    return isinstance(value, int | float | str)


def _constant(file: File, node: ast.AST, variables: dict[str, Any] | None = None) -> Any:
    """The value of literal data, which may name other literal data. None where it cannot be told."""
    if isinstance(node, ast.Name) and variables and node.id in variables:
        return variables[node.id]
    origins = file.origins(node)
    if len(origins) != 1:
        return None
    try:
        return ast.literal_eval(origins[0])
    except (ValueError, TypeError):
        return _nested(origins[0])


def _nested(node: ast.expr) -> Any:
    """Literal data that spells its tables as `dict(A=1)`."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_nested(element) for element in node.elts]
    if (entries := entries_of(node)) is not None:
        return {key: _nested(value) for key, value in entries.items()}
    return node.value if isinstance(node, ast.Constant) else None


def find_tables(file: File, found: Findings) -> None:
    users: dict[str, set[str]] = {}
    for launch in file.launches:
        for name in names_in(launch.call):
            users.setdefault(name, set()).add(launch.kernel.name)
    for statement in file.tree.body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        table = last_name(statement.targets[0] if isinstance(statement, ast.Assign) else statement.target)
        entries = entries_of(statement.value)
        if table.endswith("_KNOBS") and entries is not None and len(file.globals_named(table)) == 1:
            site = table.removesuffix("_KNOBS")
            namesakes = {name for name in file.kernels if name.upper().strip("_") == site.strip("_")}
            _add_table(file, found, site, entries, users.get(table, set()) | namesakes)


def _add_table(file: File, found: Findings, site: str, entries: dict[str, ast.expr], kernels: set[str]) -> None:
    def companion(suffix: str, kind: type | tuple[type, ...]) -> Any:
        value = _constant(file, ast.Name(site + suffix))
        return value if isinstance(value, kind) else None

    found.covered |= kernels
    feeds_dot = ".dot(" in file.source and any(usage_of(file, file.kernels[name]).has_dot for name in kernels)
    if any("SPLIT" in name.upper() for name in entries):
        kernels = kernels | _partners(file, kernels)
    listed = companion("_CHOICES", dict) or {}
    for name, node in entries.items():
        if not isinstance(node, ast.Constant) or not isinstance(node.value, int | float | str):
            continue
        allowed = listed.get(name)
        choices = tuple(filter(_is_value, allowed)) if isinstance(allowed, list | tuple) else ()
        if not choices and (type(node.value) is not int or node.value < 1):
            choices = (node.value,)
        knob = Knob(site, name, kind_by_name(name) or "count", node.value, tuple(sorted(kernels)), choices, feeds_dot)
        found.knobs.append(knob)
        found.holes.append(LiteralHole(file.span(node), knob, file.text(node)))
    presets = [preset for preset in companion("_PRESETS", (list, tuple)) or () if isinstance(preset, dict)]
    found.presets[site] = [{key: value for key, value in preset.items() if _is_value(value)} for preset in presets]


def _partners(file: File, kernels: set[str]) -> set[str]:
    """Splitting a kernel's work moves some of it to the kernel that joins the parts, in the same small launcher."""
    launchers = {file.scope_of(launch.call) for launch in file.launches if launch.kernel.name in kernels}
    together = {launch.kernel.name for launch in file.launches if file.scope_of(launch.call) in launchers}
    for function in file.tree.body:  # it may hand both kernels to a launcher that others share
        if isinstance(function, ast.FunctionDef) and function.name not in file.kernels and names_in(function) & kernels:
            together |= names_in(function) & file.kernels.keys()
    return together if len(together) <= len(kernels) + 2 else set()


def find_autotuned(file: File, found: Findings) -> None:
    launched = {launch.kernel.name for launch in file.launches}
    for kernel in file.kernels.values():
        for decorator in kernel.decorator_list:
            if isinstance(decorator, ast.Call) and last_name(decorator) == "autotune":
                listed = [*decorator.args[:1], *(word.value for word in decorator.keywords if word.arg == "configs")]
                if listed and kernel.name in launched - found.covered:
                    _add_configs(file, found, kernel, listed[0])
                found.covered.add(kernel.name)


def _add_configs(file: File, found: Findings, kernel: ast.FunctionDef, listed: ast.expr) -> None:
    calls = list(islice(_config_calls(file, listed, {}), _MOST_CONFIGS))
    configs = [config for call, variables in calls if (config := _read_config(file, call, variables))]
    configs = [config for config in configs if config.keys() == configs[0].keys()]
    if not configs:
        return
    first = calls[0][0]
    extras = [word for word in first.keywords if word.arg not in ("kwargs", *TRITON_DEFAULTS)]
    if any(name in calls[0][1] or file.scope_of(first) is not file.tree for name in names_in(*extras)):
        return  # its hook needs names that the decorator cannot see
    usage = usage_of(file, kernel)
    knobs = []
    for name, initial in configs[0].items():
        kind = kind_by_name(name) or ("block" if name in usage.shapes else "count")
        steps = name in usage.loop_steps or name in usage.grid_steps
        free = type(initial) is int and (name in TRITON_DEFAULTS or (kind == "block" and steps))
        choices = () if free else tuple(dict.fromkeys(config[name] for config in configs))
        matters = kind != "stages" or usage.has_loop
        knobs.append(Knob(kernel.name, name, kind, initial, (kernel.name,), choices, usage.has_dot, matters))
    as_written = tuple(configs[0].values()) if len(calls) == 1 else (None,) * len(knobs)
    spelled = "".join(f", {file.text(word)}" for word in extras)
    found.knobs += knobs
    found.holes.append(
        ConfigsHole(file.span(listed), tuple(knobs), file.text(listed), as_written, file.text(first.func), spelled)
    )
    found.presets[kernel.name] = configs


def _config_calls(
    file: File, node: ast.AST, variables: dict[str, Any], depth: int = 12
) -> Iterator[tuple[ast.Call, dict[str, Any]]]:
    """Each `Config(...)` that an expression builds, with the values of the loop variables around it."""
    if isinstance(node, ast.Call) and last_name(node) == "Config":
        yield node, variables
    elif depth == 0:
        return
    elif isinstance(node, ast.ListComp | ast.GeneratorExp):
        for bound in _iterations(file, [(loop.target, loop.iter) for loop in node.generators], variables):
            yield from _config_calls(file, node.elt, bound, depth - 1)
    elif isinstance(node, ast.For):
        for bound in _iterations(file, [(node.target, node.iter)], variables):
            for statement in node.body:
                yield from _config_calls(file, statement, bound, depth - 1)
    else:
        in_function = isinstance(node, ast.Name) and file.scope_of(node) is not file.tree  # its body is being read
        for child in [*ast.iter_child_nodes(node), *([] if in_function else file.definitions(node))]:
            yield from _config_calls(file, child, variables, depth - 1)
        if in_function and isinstance(node, ast.Name):
            for definition in file.globals_named(node.id):
                yield from _config_calls(file, definition, variables, depth - 1)


def _iterations(
    file: File, loops: list[tuple[ast.expr, ast.expr]], variables: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    if not loops:
        yield variables
        return
    target, iterable = loops[0]
    values = _constant(file, iterable, variables)
    for value in values if isinstance(values, list | tuple) else ():
        if isinstance(target, ast.Tuple) and isinstance(value, list | tuple):
            bound = dict(zip(map(last_name, target.elts), value, strict=False))
        else:
            bound = {last_name(target): value}
        yield from _iterations(file, loops[1:], variables | bound)


def _read_config(file: File, call: ast.Call, variables: dict[str, Any]) -> dict[str, Value] | None:
    given = dict(zip(("kwargs", *TRITON_DEFAULTS), call.args, strict=False))
    given |= {word.arg: word.value for word in call.keywords if word.arg}
    entries = entries_of(given["kwargs"]) if "kwargs" in given else None
    if entries is None:
        return None
    config = {name: _constant(file, node, variables) for name, node in entries.items()}
    for name, default in TRITON_DEFAULTS.items():
        config[name] = _constant(file, given[name], variables) if name in given else default
    return config if all(map(_is_value, config.values())) else None

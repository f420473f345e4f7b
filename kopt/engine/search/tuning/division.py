"""Divides a structure's knobs into units that can be tuned apart."""

from __future__ import annotations

import ast

from kopt.engine.search.knobs import Space, Values
from kopt.engine.search.tuning.unit import Unit
from kopt.parsing import parse_module
from kopt.records import Measurement

_TABLE = "_KNOBS"
_WHOLE_CALLS = ("compute", "prepare")


def divide(space: Space, source: str, start: Values, first: Measurement, gpu: bool) -> list[Unit]:
    """A unit for each set of kernels that share knobs. `first` says roughly what each costs."""
    launchers = _launchers_in(source) if space.knobs else {}
    groups: list[tuple[set[str], list[int]]] = []
    for position, knob in enumerate(space.knobs):
        names, positions = {knob.site, *knob.kernels}, [position]
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, positions = names | group[0], sorted(positions + group[1])
        groups.append((names, positions))

    times = {use.name: use.time_ms for use in first.kernels}
    units = []
    for names, positions in groups:
        knobs, setting = [space.knobs[at] for at in positions], tuple(start[at] for at in positions)
        unit = Unit(knobs, positions, setting, space.presets, gpu)
        unit.launchers = frozenset(name for knob in knobs for name in launchers.get(knob.site, ()))
        unit.identity = (*sorted(space.fingerprints[each] for each in unit.kernels), repr(unit.ladders))
        unit.identity += tuple(knob.name for knob in knobs)
        unit.first_guess = sum(times.get(name, 0.0) for name in names)
        # One that has a launcher may have left its work to a library. Any other never runs on these inputs.
        if not unit.first_guess and (unit.launchers or not any(times.values())):
            unit.first_guess = first.latency_ms / len(groups)
        if unit.first_guess:
            units.append(unit)
    return units


def _launchers_in(source: str) -> dict[str, set[str]]:
    """By a table's site, the host functions in which it may choose what is launched, and not only how."""
    found: dict[str, set[str]] = {}
    for function in parse_module(source).body:
        if isinstance(function, ast.FunctionDef) and not function.decorator_list and function.name not in _WHOLE_CALLS:
            for table in _governing_tables(function):
                found.setdefault(table.removesuffix(_TABLE), set()).add(function.name)
    return found


def _governing_tables(function: ast.FunctionDef) -> set[str]:
    """Those that it hands to another function, or branches on."""
    uses: list[ast.AST] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Call):
            uses += [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg)]
        elif isinstance(node, ast.If | ast.IfExp):
            uses += ast.walk(node.test)
    return {node.id for node in uses if isinstance(node, ast.Name) and node.id.endswith(_TABLE)}

"""What a launch passes to its kernel: itself, from tables and config objects, and through heuristics."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict

from kopt.engine.search.knobs.syntax import File, Launch, bind, defaults_of, entries_of, last_name
from kopt.engine.search.knobs.tables import TRITON_DEFAULTS


def arguments_of(file: File, launch: Launch) -> tuple[dict[str, ast.expr], bool]:
    """By name, and whether an option can be added with no risk of giving it twice."""
    kernel = launch.kernel
    names = [parameter.arg for parameter in ast.walk(kernel.args) if isinstance(parameter, ast.arg)]
    spread = [keyword.value for keyword in launch.call.keywords if keyword.arg is None]
    tables = [table for value in spread for table in _tables(file, value, [*names, *TRITON_DEFAULTS])]
    heuristics = [each for each in kernel.decorator_list if last_name(each) == "heuristics"]
    rules = [_tables(file, given, ())[0] for each in heuristics for given in _given_to(each)[:1]]
    choices = defaultdict(list)
    for table in filter(None, tables):
        for name, value in table.items():
            choices[name].append(value)
    arguments = defaults_of(kernel) | bind(launch.call, kernel)
    arguments |= {name: functools.reduce(_either, values) for name, values in choices.items()}
    arguments |= {name: _result_of(rule) for table in filter(None, rules) for name, rule in table.items()}
    others = "".join(file.text(each) for each in kernel.decorator_list if each not in heuristics)
    has_arguments = bool(launch.call.args or launch.call.keywords)
    return arguments, has_arguments and None not in (*tables, *rules) and "num_" not in others


def _tables(file: File, node: ast.expr, names: list[str] | tuple[()]) -> list[dict[str, ast.expr] | None]:
    """Those that `**node` may stand for. None is one that cannot be read."""
    tables: list[dict[str, ast.expr] | None] = []
    for origin in file.origins(node):
        match origin:
            case ast.Call(ast.Attribute(config, "all_kwargs")):  # of a `triton.Config`
                options = _fields(file, config, list(TRITON_DEFAULTS))
                tables += [*_tables(file, ast.Attribute(config, "kwargs", ast.Load()), names), options, None]
            case ast.Call(ast.Attribute(config, "_asdict")) | ast.Attribute(config, "__dict__"):
                tables.append(_fields(file, config, names))
            case ast.Call(function, [config]) if last_name(function) in ("asdict", "vars"):
                tables.append(_fields(file, config, names))
            case _:
                tables.append(entries_of(origin))
    return tables or [None]


def _fields(file: File, config: ast.expr, names: list[str] | tuple[()]) -> dict[str, ast.expr] | None:
    fields: dict[str, ast.expr] = {name: ast.Attribute(config, name, ast.Load()) for name in names}
    return {name: node for name, node in fields.items() if file.definitions(node)} or None


def _given_to(call: ast.expr) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)] if isinstance(call, ast.Call) else []


def _result_of(rule: ast.expr) -> ast.expr:
    return rule.body if isinstance(rule, ast.Lambda) else ast.Call(rule, [], [])


def _either(one: ast.expr, other: ast.expr) -> ast.expr:
    return ast.IfExp(ast.Constant(None), one, other)

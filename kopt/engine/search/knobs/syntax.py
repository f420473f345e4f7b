"""A file's kernels and launches, and where the values of its host code come from."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from kopt.engine.search.knobs.space import Span
from kopt.parsing import parse_module
from kopt.source.outline import is_main_block

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def last_name(node: ast.AST | None) -> str:
    """`cdiv` for `cdiv`, `triton.cdiv` and `triton.cdiv(a, b)`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def names_in(*nodes: ast.AST) -> set[str]:
    return {child.id for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name)}


def defaults_of(function: Function) -> dict[str, ast.expr]:
    spec = function.args
    positional = zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False)
    pairs = [*positional, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)]
    return {parameter.arg: default for parameter, default in pairs if default is not None}


def bind(call: ast.Call, function: Function, skip: int = 0) -> dict[str, ast.expr]:
    """A call's arguments by parameter, as far as the text shows."""
    bound = {}
    for parameter, argument in zip([*function.args.posonlyargs, *function.args.args][skip:], call.args, strict=False):
        if isinstance(argument, ast.Starred):
            break
        bound[parameter.arg] = argument
    return bound | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def entries_of(node: ast.expr) -> dict[str, ast.expr] | None:
    """The entries of `{"A": 1}` or `dict(A=1)`."""
    if isinstance(node, ast.Dict):
        keys = [key.value if isinstance(key, ast.Constant) else None for key in node.keys]
        entries = {key: value for key, value in zip(keys, node.values, strict=True) if isinstance(key, str)}
        return entries if len(entries) == len(keys) else None
    if isinstance(node, ast.Call) and last_name(node) == "dict" and not node.args:
        entries = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        return entries if len(entries) == len(node.keywords) else None
    return None


@dataclass(frozen=True)
class Launch:
    kernel: ast.FunctionDef
    call: ast.Call
    grid: ast.expr
    reruns: tuple[ast.Call, ...] = ()  # of the compiled kernel that the call returns, each with a grid of its own
    is_direct: bool = True  # false for `kernel.warmup(...)`
    alternatives: tuple[str, ...] = ()  # the other kernels of `(fast if causal else plain)[grid](...)`

    @property
    def kernel_names(self) -> tuple[str, ...]:
        return self.kernel.name, *self.alternatives


class File:
    """An index of one source. Kernel bodies are left unread until they are asked about."""

    def __init__(self, source: str) -> None:
        self.tree = parse_module(source)
        self.source = source
        self.kernels: dict[str, ast.FunctionDef] = {}
        self._lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", source)
        self._line_starts = [0, *accumulate(map(len, self._lines))]
        self._scopes: dict[ast.AST, tuple[ast.AST, ...]] = {}  # innermost first
        self._bindings: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)
        self._attributes: dict[str, list[ast.AST]] = defaultdict(list)
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._functions: list[tuple[Function, ast.AST]] = []
        self._returns: dict[ast.AST, list[ast.AST]] = defaultdict(list)
        self._stored: dict[tuple[str, object], list[ast.AST]] = defaultdict(list)  # by `table["key"] = value`
        self._classes: list[ast.ClassDef] = []
        self._reading: set[ast.expr] = set()
        self._indexed_calls: list[tuple[ast.Call, ast.Subscript]] = []
        self._index(self.tree, (self.tree,))
        for function, parent in self._functions:
            self._bind_parameters(function, parent)
        self._bind_fields()
        self.launches = sorted(self._find_launches(), key=lambda launch: self.span(launch.call))

    def span(self, node: ast.expr | ast.stmt | ast.keyword) -> Span:
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno or 1, node.end_col_offset or 0)

    def text(self, node: ast.expr | ast.stmt | ast.keyword) -> str:
        start, end = self.span(node)
        return self.source[start:end]

    def scope_of(self, node: ast.AST) -> ast.AST:
        return self._scopes.get(node, (self.tree,))[0]

    def globals_named(self, name: str) -> list[ast.AST]:
        return self._bindings.get((self.tree, name), [])

    def definitions(self, node: ast.AST) -> list[ast.AST]:
        """What a name, an attribute or a table's entry may stand for, one step back."""
        if isinstance(node, ast.Name):
            scopes = self._scopes.get(node, (self.tree,))
            return next((self._bindings[scope, node.id] for scope in scopes if (scope, node.id) in self._bindings), [])
        if isinstance(node, ast.Attribute):
            return self._attributes.get(node.attr, [])
        match node:
            case ast.Subscript(table, key):
                return self._items(table, key)
            case ast.Call(ast.Attribute(table, "get"), [key, *default]):
                return [*self._items(table, key), *default]
            case ast.Call(function):
                return [value for each in self.definitions(function) for value in self._returns.get(each, ())]
        return []

    def _items(self, table: ast.expr, key: ast.expr) -> list[ast.AST]:
        """All of them, where the key is only known when it runs."""
        if table in self._reading:  # as in `x = x[0]`
            return []
        self._reading.add(table)
        tables = self.origins(table, depth=4)
        self._reading.remove(table)
        if isinstance(key, ast.Constant):
            stored = self._stored.get((last_name(table), key.value), [])
            return [*filter(None, (_item(each, key.value) for each in tables)), *stored]
        containers = (each for each in tables if not isinstance(key, ast.Slice))
        return [item for each in containers for item in getattr(each, "values", None) or getattr(each, "elts", ())]

    def origins(self, node: ast.AST, depth: int = 8) -> list[ast.expr]:
        """The expressions whose value `node` may take."""
        steps: list[ast.AST]
        if isinstance(node, ast.IfExp):
            steps = [node.body, node.orelse]
        elif isinstance(node, ast.BoolOp):  # as in `config or DEFAULT`
            steps = list(node.values)
        elif isinstance(node, ast.Call) and last_name(node) in ("constexpr", "int", "min"):
            steps = list(node.args)
        else:
            steps = self.definitions(node)
        if not steps or depth == 0:
            return [node] if isinstance(node, ast.expr) else []
        return list(dict.fromkeys(origin for step in steps for origin in self.origins(step, depth - 1)))

    def closure(self, node: ast.AST) -> Iterator[ast.AST]:
        """Every node that the value of `node` is computed from."""
        pending, seen = [node], {node}
        while pending:
            current = pending.pop()
            yield current
            for step in [*ast.iter_child_nodes(current), *self.definitions(current)]:
                if step not in seen:
                    seen.add(step)
                    pending.append(step)

    def _offset(self, line: int, column: int) -> int:
        text = self._lines[line - 1]  # the tree counts columns in bytes
        return self._line_starts[line - 1] + (column if text.isascii() else len(text.encode()[:column].decode()))

    def _index(self, node: ast.AST, scopes: tuple[ast.AST, ...]) -> None:
        if is_main_block(node):
            return
        if isinstance(node, ast.ClassDef):
            self._classes.append(node)
        if isinstance(node, ast.FunctionDef):
            if any(last_name(decorator) == "jit" for decorator in node.decorator_list):
                self.kernels[node.name] = node
                return
            self._bindings[scopes[0], node.name].append(node)
            if isinstance(scopes[0], ast.ClassDef):
                self._attributes[node.name].append(node)
        if isinstance(node, Function):
            self._functions.append((node, scopes[0]))
        if isinstance(node, Function | ast.ClassDef):
            scopes = (node, *scopes)
        elif isinstance(node, ast.Name):
            self._scopes[node] = scopes
            return
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value, scopes[0])
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            self._assign(node.target, node.value, scopes[0])
        elif isinstance(node, ast.Return) and node.value is not None:
            self._returns[scopes[0]].append(node.value)
        elif isinstance(node, ast.Call):
            self._scopes[node] = scopes
            self._calls[last_name(node)].append(node)
            if isinstance(node.func, ast.Subscript):
                self._indexed_calls.append((node, node.func))
        for child in ast.iter_child_nodes(node):
            self._index(child, scopes)

    def _assign(self, target: ast.expr, value: ast.expr, scope: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for position, element in enumerate(target.elts):
                part = _item(value, position) or ast.Subscript(value, ast.Constant(position), ast.Load())
                self._assign(element, part, scope)
        elif isinstance(target, ast.Attribute) or isinstance(scope, ast.ClassDef):
            self._attributes[last_name(target)].append(value)
        elif isinstance(target, ast.Name):
            self._bindings[scope, target.id].append(value)
        elif isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
            self._stored[last_name(target.value), target.slice.value].append(value)

    def _bind_fields(self) -> None:
        """What config objects are made with: dataclasses, named tuples, namespaces and `triton.Config`."""
        fields = {"Config": ["kwargs", "num_warps", "num_stages"], "SimpleNamespace": [], "Namespace": []}
        fields |= {"replace": [], "_replace": []}
        for node in self._classes:
            fields[node.name] = [last_name(each.target) for each in node.body if isinstance(each, ast.AnnAssign)]
        for (scope, name), values in self._bindings.items():
            match values:
                case [ast.Call(args=[_, names]) as call] if scope is self.tree and last_name(call) == "namedtuple":
                    fields[name] = re.findall(r"\w+", self.text(names))
        for name, known in fields.items():
            for call in self._calls.get(name, ()):
                given = [*zip(known, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
                for field, value in given:
                    self._attributes[field or ""].append(value)

    def _bind_parameters(self, function: Function, parent: ast.AST) -> None:
        """A parameter stands for what callers in this file pass, or else for its default."""
        parameters = [parameter.arg for parameter in ast.walk(function.args) if isinstance(parameter, ast.arg)]
        name = getattr(function, "name", "<lambda>")
        is_method = isinstance(parent, ast.ClassDef) and parameters[:1] in (["self"], ["cls"])
        if isinstance(parent, ast.ClassDef) and name == "__init__":
            name = parent.name
        defaults = defaults_of(function)
        calls = [defaults | bind(call, function, skip=is_method) for call in self._calls.get(name, [])]
        for parameter in parameters:
            self._bindings[function, parameter] += [
                call[parameter] for call in calls or [defaults] if parameter in call
            ]

    def _find_launches(self) -> Iterator[Launch]:
        direct = {call: kernel for call, indexed in self._indexed_calls if (kernel := self._kernel_of(indexed.value))}
        handles = [(call, indexed) for call, indexed in self._indexed_calls if call not in direct]

        def reruns_of(call: ast.Call) -> tuple[ast.Call, ...]:
            return tuple(each for each, indexed in handles if call in self.origins(indexed.value))

        for call, indexed in self._indexed_calls:
            if call in direct:
                others = self.kernels.keys() & set(map(last_name, self.origins(indexed.value))) - {direct[call].name}
                yield Launch(direct[call], call, indexed.slice, reruns_of(call), alternatives=tuple(sorted(others)))
        for call in (*self._calls.get("warmup", ()), *self._calls.get("run", ())):
            grid = next((keyword.value for keyword in call.keywords if keyword.arg == "grid"), None)
            if grid and isinstance(call.func, ast.Attribute) and (kernel := self._kernel_of(call.func.value)):
                nearby = tuple(each for each, _ in handles if self.scope_of(each) is self.scope_of(call))
                yield Launch(kernel, call, grid, reruns_of(call) or nearby, is_direct=False)

    def _kernel_of(self, node: ast.expr) -> ast.FunctionDef | None:
        for origin in [node, *self.origins(node)]:
            wrapped = origin.args[0] if isinstance(origin, ast.Call) and origin.args else origin
            if last_name(wrapped) in self.kernels:
                return self.kernels[last_name(wrapped)]
        return None


def _item(table: ast.expr, key: object) -> ast.expr | None:
    if isinstance(table, ast.Tuple | ast.List) and isinstance(key, int):
        return table.elts[key] if key < len(table.elts) else None
    return (entries_of(table) or {}).get(key) if isinstance(key, str) else None


def parse(source: str) -> File | None:
    try:
        return File(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None

"""Finds the functions of an operator's file that lead to a kernel, and tells them from its tests."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kopt.source.outline import Function, Statement, bound_by, is_kernel, is_main_block

INPUT_FUNCTIONS = frozenset(
    {"get_inputs", "get_input_sets", "get_workload", "get_inputs_at", "get_input_kwargs", "get_input_kwarg_sets"}
)

_TEST_NAME = re.compile(r"_*(run_)?((unit_?)?test|bench|main$)|.*_(tests?|bench|benchmarks?)$", re.IGNORECASE)
_TEST_DECORATOR = re.compile(r"pytest|parametrize|perf_report|fixture|unittest")
_TEST_CALL = re.compile(r"allclose|assert_\w*(close|equal)\w*|gradcheck|do_bench\w*|timeit|perf_counter|time|print")
_BACKWARD_NAME = re.compile(r"bwd|backward|bprop|(^|_)grad(ient)?s?($|_)", re.IGNORECASE)
_WRAPPERS = re.compile(r"partial|compile|custom_op|triton_op|cache|lru_cache|wraps|no_grad|inference_mode|script")
_NOT_ENTRIES = ("backward", "setup_context", "jvp", "vmap")


@dataclass(frozen=True)
class Launcher:
    name: str  # of a function, or `Class.method`
    statement: Statement
    is_direct: bool  # it names a kernel itself
    reaches: frozenset[str]  # the file's names that it uses, however indirectly
    parameters: ast.arguments | None = None

    @property
    def owner(self) -> str:
        """The name that the file binds."""
        return self.name.partition(".")[0]

    def accepts(self, positional: int) -> bool:
        if (given := self.parameters) is None:
            return True
        most = len(given.posonlyargs) + len(given.args)
        return most - len(given.defaults) <= positional and (positional <= most or given.vararg is not None)


def alias_of(name: str) -> str:
    """Candidates and exports know a method by a plain name."""
    return name.replace(".", "_")


def is_backward(name: str) -> bool:
    return bool(_BACKWARD_NAME.search(name))


def last_word(node: ast.AST) -> str:
    while isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def kernels_in(statements: Iterable[Statement]) -> set[str]:
    return {getattr(node, "name", "") for each in statements for node in ast.walk(each.node) if is_kernel(node)}


class Launching:
    """Which of a file's statements lead to a launch, and what each of those is."""

    def __init__(self, statements: Sequence[Statement], entry: str | None = None) -> None:
        self._statements = statements
        self._entry = (entry or "").partition(".")[0]
        self.kernels = kernels_in(statements)
        self._imported = bound_by(each for each in statements if each.is_import)
        self._own = bound_by(each for each in statements if each.is_definition)
        self._uses: dict[str, set[str]] = {}
        for each in statements:
            for name in each.binds:
                self._uses.setdefault(name, set()).update(each.uses)
        self._direct = {each for each in statements if not each.is_kernel and self._names_a_kernel(each)}
        self._launching = bound_by(self._direct) | {self._entry}
        self.launchers = self._find(leniently=False) or self._find(leniently=True)

    def reached_by(self, statement: Statement) -> frozenset[str]:
        found, pending = set(statement.uses), list(statement.uses)
        while pending:
            pending += (new := self._uses.get(pending.pop(), set()) - found)
            found |= new
        return frozenset(found)

    def leads_to_launch(self, statement: Statement) -> bool:
        return statement in self._direct or not self._launching.isdisjoint(self.reached_by(statement))

    def is_test(self, statement: Statement) -> bool:
        """Whether it defines a test, a benchmark or a demonstration."""
        node = statement.node
        if not statement.is_definition or statement.is_kernel or statement.name in INPUT_FUNCTIONS:
            return False
        return all(each.statement is not statement for each in self.launchers) and self._seems_test(statement, node)

    def is_alias(self, statement: Statement) -> bool:
        """As in `norm = Norm.apply`, or `fast = torch.compile(slow)`: it names a function and runs none."""
        match statement.node:
            case ast.Assign(targets=[ast.Name()], value=value) | ast.AnnAssign(target=ast.Name(), value=value):
                return value is not None and self._is_function(value)
        return False

    def _is_function(self, value: ast.expr) -> bool:
        match value:
            case ast.Lambda():
                return True
            case ast.Name(name) | ast.Attribute(ast.Name(name)):
                return name in self._own
            case ast.Call(func, args):
                is_decorator = last_word(func) in self._own - self._launching and isinstance(func, ast.Name)
                wraps = _WRAPPERS.fullmatch(last_word(func)) or (is_decorator and len(args) == 1)
                return bool(wraps and not _TEST_NAME.match(last_word(func))) and any(map(self._is_function, args))
        return False

    def _names_a_kernel(self, statement: Statement) -> bool:
        if statement.uses & self.kernels or any(map(is_kernel, ast.walk(statement.node))):
            return True
        # One that another file defines shows only in how it is called.
        called = (node.func for node in ast.walk(statement.node) if isinstance(node, ast.Call))
        indexed = (ast.unparse(func.value) for func in called if isinstance(func, ast.Subscript))
        return any(name.partition(".")[0] in self._imported for name in indexed)

    def _seems_test(self, statement: Statement, node: ast.stmt) -> bool:
        marks = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ())]
        if _TEST_NAME.match(statement.name) or any(_TEST_DECORATOR.search(ast.unparse(mark)) for mark in marks):
            return True
        if not isinstance(node, Function) or not self.leads_to_launch(statement):
            return False
        if not any(isinstance(part, ast.arg) for part in ast.walk(node.args)):
            return True
        parts = list(ast.walk(node))
        returns = any(isinstance(part, ast.Return) and part.value for part in parts)
        checks = any(isinstance(part, ast.Call) and _TEST_CALL.fullmatch(last_word(part)) for part in parts)
        return checks and not returns and statement not in self._direct

    def _find(self, *, leniently: bool) -> list[Launcher]:
        """`leniently` admits the name of a test, for a function that takes arguments and launches a kernel itself."""
        found: dict[str, Launcher] = {}
        for each in self._statements:
            node, is_direct = each.node, each in self._direct
            if each.is_kernel or each.name in INPUT_FUNCTIONS or is_main_block(node):
                continue
            is_named = self._entry in each.binds
            if not is_named and not ((each.is_definition or self.is_alias(each)) and self.leads_to_launch(each)):
                continue
            if each.is_definition and not is_named and self._seems_test(each, node):
                is_plain = isinstance(node, Function) and node.args.args and not node.decorator_list
                if not (leniently and is_direct and is_plain and not each.name.startswith("test_")):
                    continue
            names = _methods(node) if isinstance(node, ast.ClassDef) else [self._entry if is_named else each.name]
            parameters = node.args if isinstance(node, Function) else None
            found |= {name: Launcher(name, each, is_direct, self.reached_by(each), parameters) for name in names}
        return list(found.values())


def _methods(node: ast.ClassDef) -> list[str]:
    """The one by which it is usually called comes first."""
    plain = [
        each.name
        for each in node.body
        if isinstance(each, ast.FunctionDef)
        and not {"property", "classmethod", "cached_property", "jit"} & set(map(last_word, each.decorator_list))
        and each.name not in _NOT_ENTRIES
        and (each.name == "__call__" or not each.name.startswith("__"))
    ]
    applies = ["apply"] * any("Function" in ast.unparse(base) for base in node.bases)
    ordered = sorted(plain, key=lambda name: name not in ("forward", "__call__"))
    return [f"{node.name}.{name}" for name in (*applies, *ordered)]


def likeliest(launchers: Sequence[Launcher], called: Collection[str], arguments: int | None) -> list[Launcher]:
    """The entries that the text alone leaves to choose from. `called` are the names that the file's tests use."""
    left = list({each.owner: each for each in reversed(launchers)}.values())[::-1]

    def narrow(kept: Iterable[Launcher]) -> None:
        left[:] = list(kept) or left

    narrow(each for each in left if arguments is None or each.accepts(arguments))
    narrow(each for each in left if each.owner in called)
    narrow(each for each in left if not is_backward(each.name))
    narrow(each for each in left if "." not in each.name)
    # Without a call to go by, the inputs are more likely the launcher's own than those of a function that uses it.
    if not any(each.owner in called for each in left) and sum(each.is_direct for each in left) == 1:
        narrow(each for each in left if each.is_direct)
    if not any(each.owner in called or each.is_direct for each in left):
        narrow([each for each in left if not any(other.owner in each.reaches for other in left)])
    narrow([each for each in left if not any(each.owner in other.reaches for other in left if other is not each)])
    return left

"""Parts an operator's file into the code that its users import, and the tests and benchmarks that it carries."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kopt.source.imports import imports_of
from kopt.source.launchers import INPUT_FUNCTIONS, Launcher, Launching, last_word
from kopt.source.outline import Function, Statement, bound_by, first_line, is_main_block, needed_for, outline

# Calls that change a library or a container, where others only compute or print.
_SETS_SOMETHING = re.compile(
    r"_*(set|use|enable|disable|register|load|init)(_\w+)?|\w*seed\w*|activate|impl\w*|define|fake"
    r"|insert|append|extend|update|add|pop|remove|setdefault|setattr|putenv|chdir|filterwarnings|simplefilter"
)


@dataclass(frozen=True)
class Parts:
    source: str
    library: tuple[Statement, ...]
    tests: tuple[Statement, ...]
    launchers: tuple[Launcher, ...]
    kernels: frozenset[str]
    called: frozenset[str]  # what the tests use, of the names that lead to a launch

    def text(self) -> str:
        """The library. Its lines keep their numbers, so that an error names the line of the user's file."""
        return without(self.source, self.tests) if self.tests else self.source


def parts_of(source: str, entry: str | None = None) -> Parts:
    """`entry` stays in the library whatever it looks like."""
    statements = outline(source)
    launching = Launching(statements, entry)
    kept = _Library(statements, launching).kept
    tests = tuple(each for each in statements if each not in kept)
    owners = {each.owner for each in launching.launchers} | launching.kernels
    called = frozenset().union(*(each.uses for each in tests)) & owners
    library = tuple(each for each in statements if each in kept)
    return Parts(source, library, tests, tuple(launching.launchers), frozenset(launching.kernels), called)


def without(source: str, unwanted: Iterable[Statement]) -> str:
    """With empty lines in place of these statements, and of the comments above them."""
    dropped = {(each.node.lineno, each.node.col_offset) for each in unwanted}
    lines = source.split("\n")
    blank: set[int] = set()
    kept: list[ast.stmt] = []
    end = 0
    for each in outline(source):
        node, start, end = each.node, end, each.node.end_lineno or 0
        if (node.lineno, node.col_offset) in dropped:
            blank.update(range(min(start, first_line(node) - 1), end))
        else:
            kept.append(node)
    crowded = [node for node in kept if blank & {node.lineno - 1, (node.end_lineno or 0) - 1}]  # as in `a = 1; f(a)`
    blank.update(index for node in crowded for index in range(node.lineno - 1, node.end_lineno or 0))
    lines = ["" if index in blank else line for index, line in enumerate(lines)]
    for node in crowded:
        lines[node.lineno - 1] = "; ".join(filter(None, [lines[node.lineno - 1], ast.unparse(node)]))
    return "\n".join(lines).rstrip() + "\n"


class _Library:
    def __init__(self, statements: Sequence[Statement], launching: Launching) -> None:
        self._launching = launching
        self._functions = {each.name: each for each in statements if isinstance(each.node, Function)}
        self._all = [each for each in statements if not is_main_block(each.node)]
        self._imports = [each for each in self._all if each.is_import]
        self._names = bound_by(self._all)
        runs = {each for each in self._all if self._runs_a_kernel(each)}
        # One that launches counts only where nothing else provides its names, as for a table that a kernel fills.
        quiet = bound_by(each for each in self._all if each not in runs)
        self._providers = [each for each in self._all if each not in runs or each.binds - quiet]

        roots = {each.owner for each in launching.launchers} | launching.kernels | INPUT_FUNCTIONS
        self.kept = set(needed_for(roots, self._providers))
        tests = [each for each in statements if each in runs or launching.is_test(each) or each not in self._all]
        self._test_data = frozenset().union(*map(launching.reached_by, tests)) - bound_by([*self.kept, *self._imports])
        while more := [each for each in self._all if each not in self.kept | runs and self._belongs(each)]:
            self.kept |= {*more, *needed_for(frozenset().union(*(each.uses for each in more)), self._providers)}
        for_tests = frozenset().union(*(each.uses for each in statements if each not in self.kept))
        self.kept |= {each for each in self._imports if self._is_own_import(each, for_tests)}

    def _runs_a_kernel(self, statement: Statement) -> bool:
        """Whether running the statement itself may launch one."""
        if statement.is_definition or self._launching.is_alias(statement):
            return False
        owners = {each.owner for each in self._launching.launchers}
        for call in _calls_at_import(statement.node):
            is_launch = isinstance(call.func, ast.Subscript) or last_word(call) in ("warmup", "run")
            if is_launch and self._launching.leads_to_launch(statement):
                return True
            if not _SETS_SOMETHING.fullmatch(last_word(call)) or isinstance(call.func, ast.Name):
                used = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
                functions = [self._functions[name] for name in used & self._functions.keys() - self._launching.kernels]
                if used & owners or any(map(self._launching.leads_to_launch, functions)):
                    return True
        return False

    def _belongs(self, statement: Statement) -> bool:
        node = statement.node
        if statement.is_import or self._launching.is_test(statement):
            return False
        known = bound_by([*self.kept, *self._imports])
        if not statement.is_definition and self._sets_up(node, known - self._test_data, set()):
            return not _is_seeding(node) or self._draws_after(statement)
        if not statement.uses & self._names <= known:
            return False
        if isinstance(node, ast.Assert):  # it is a check, however little it calls
            return False
        return statement.is_definition or self._launching.is_alias(statement) or not _calls_at_import(node)

    def _draws_after(self, seeding: Statement) -> bool:
        """Whether the library may need that seed. If not, importing it must leave its user's generators alone."""
        later = [each for each in self.kept if each.node.lineno > seeding.node.lineno and not each.is_definition]
        return any(_calls_at_import(each.node) and not self._launching.is_alias(each) for each in later)

    def _sets_up(self, node: ast.AST, known: frozenset[str], followed: set[str]) -> bool:
        """Whether it changes something that the library may depend on, such as torch's settings or a table."""
        for part in ast.walk(node):
            match part:
                case ast.Global(names) if known.intersection(names):
                    return True
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) if _root(part) in known:
                    return True
                case ast.Call(ast.Name(name)) if name in self._functions:
                    function = self._functions[name]
                    if name not in followed and not self._launching.is_test(function):
                        followed.add(name)
                        if self._sets_up(function.node, known & function.mentioned, followed):
                            return True
                case ast.Call(func, args) if _SETS_SOMETHING.fullmatch(last_word(func)):
                    subject = args[0] if last_word(func) == "setattr" and args else func
                    is_arithmetic = ast.unparse(func) in ("torch.add", "torch.load", "np.load", "json.load")
                    if (
                        _root(subject) in known
                        and not is_arithmetic
                        and ("seed" not in last_word(part) or _is_seeding(node))
                    ):
                        return True
        return False

    def _is_own_import(self, statement: Statement, for_tests: frozenset[str]) -> bool:
        """One that only tests use, such as pytest, need not be installed where the library runs."""
        is_basic = all(each.is_basic for each in imports_of(statement.node))
        return is_basic or not statement.binds or not statement.binds <= for_tests


def _is_seeding(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and "seed" in last_word(node.value)


def _calls_at_import(node: ast.AST) -> list[ast.Call]:
    if isinstance(node, Function | ast.ClassDef):
        return []
    return [node] * isinstance(node, ast.Call) + [  # type: ignore[return-value]
        call for child in ast.iter_child_nodes(node) for call in _calls_at_import(child)
    ]


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")

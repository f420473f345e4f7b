"""Makes an operator's task of a file: its entry, and its code without its tests."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace

from kopt.errors import InputError
from kopt.records import Task, TaskInfo
from kopt.source.inputs import parse_inputs
from kopt.source.launchers import INPUT_FUNCTIONS, alias_of, likeliest
from kopt.source.outline import Statement, bound_by, is_main_block, outline, parses
from kopt.source.packages import with_absolute_imports
from kopt.source.selftests import Parts, parts_of, without


def whole_file(task: Task) -> str:
    """With its tests, and able to run outside its package."""
    return with_absolute_imports(task.text, task.path)


def as_operator(task: Task, wanted: str | None) -> Task:
    """It has no entry yet if only the calls that the file makes can tell which it is."""
    parts, path = parts_of(whole_file(task), wanted), task.path
    names = [each.name for each in parts.launchers]
    if wanted in parts.kernels:
        raise InputError(f"--entry {wanted} is a kernel of {path}; name the function that launches it")
    if wanted is not None:
        methods = [name for name in names if name.startswith(f"{wanted}.")]  # a class stands for how it is called
        if not (entry := wanted if wanted in names else next(iter(methods), None)):
            others = ", ".join(each.name for each in parts_of(parts.source).launchers)
            hint = f"; these launch a kernel: {others}" if others else ""
            raise InputError(f"{path} has no function `{wanted}` for --entry{hint}")
    elif not names and parts.kernels:
        where = "launches its kernels only in its tests" if parts.called else "never launches its kernels"
        raise InputError(f"{path} {where}. Add a top-level function that takes the tensors and launches them")
    elif not names:
        raise InputError(f"{path} is not a task: it defines neither a class `Model` nor a @triton.jit kernel")
    has_inputs = task.inputs is not None or not INPUT_FUNCTIONS.isdisjoint(bound_by(parts.library))
    if wanted is None:
        if len(names) > 1 and parts.called and not has_inputs:
            return replace(task, kind="operator", source=parts.text(), script=task.text, calls="")
        choices = likeliest(parts.launchers, parts.called, _count_of_inputs(task, parts))
        if len(choices) > 1:
            raise real_choice(path, [each.name for each in choices])
        entry = choices[0].name
    assert entry is not None
    if not has_inputs and not parts.called:
        parameters = next(each.parameters for each in parts.launchers if each.name == entry)
        takes = f" It takes ({ast.unparse(parameters)})." if parameters else ""
        raise InputError(
            f"{path} does not say what to call `{entry}` with.{takes} Add `get_inputs()` or a test that calls it, "
            'or pass --inputs, as in --inputs "f32[512,512],f32[512,512]"'
        )
    return _with_entry(replace(task, calls=None if has_inputs else ""), parts, entry)


def real_choice(path: str, names: Iterable[str]) -> InputError:
    return InputError(f"{path} has several functions that launch a kernel ({', '.join(names)}); pass --entry")


def with_entry(task: Task, entry: str) -> Task:
    """`entry` is a function's name, or `Class.method`."""
    return _with_entry(task, parts_of(whole_file(task), entry), entry)


def as_learnt(task: Task, info: TaskInfo) -> Task:
    """With the entry that the file's calls have shown."""
    return with_entry(task, info.entry) if task.entry is None and info.entry else task


def _with_entry(task: Task, parts: Parts, entry: str) -> Task:
    source = parts.text()
    if "." in entry:
        source = f"{source.rstrip()}\n\n\n{alias_of(entry)} = {entry}\n"
    script = "" if source == task.text else task.text
    return replace(task, kind="operator", entry=alias_of(entry), source=source, script=script)


def method_of(task: Task) -> str | None:
    """The `Class.method` that the entry stands for, if it does."""
    match outline(task.source)[-1].node if task.kind == "operator" else None:
        case ast.Assign([ast.Name(name)], ast.Attribute() as value) if (
            name == task.entry == alias_of(ast.unparse(value))
        ):
            return ast.unparse(value)
    return None


def as_candidate_of(task: Task, source: str) -> str:
    """An edited copy of the user's file, made like the task's own code: without the tests that it shares with it."""
    if task.kind != "operator" or not parses(source):
        return source
    source = with_absolute_imports(source, task.path)
    tests = {ast.dump(each.node) for each in parts_of(whole_file(task), method_of(task) or task.entry).tests}
    needed = set(parts_of(source, method_of(task) or task.entry).library)

    def is_shared(statement: Statement) -> bool:
        return statement not in needed and (ast.dump(statement.node) in tests or is_main_block(statement.node))

    source = without(source, filter(is_shared, outline(source)))
    if (method := method_of(task)) and task.entry not in bound_by(outline(source)):
        source += f"\n\n{task.entry} = {method}\n"
    return source


def _count_of_inputs(task: Task, parts: Parts) -> int | None:
    """How many arguments the entry is given by position, where the text shows that."""
    if task.inputs is not None:
        args, kwargs = parse_inputs(task.inputs if isinstance(task.inputs, str) else task.inputs[0])
        return None if kwargs else len(args)
    functions = {each.name: each.node for each in parts.library if each.name in INPUT_FUNCTIONS}
    if functions.keys() == {"get_inputs"}:
        match getattr(functions["get_inputs"], "body", [None])[-1]:
            case ast.Return(ast.List(values) | ast.Tuple(values)):
                return None if any(isinstance(value, ast.Starred) for value in values) else len(values)
    return None

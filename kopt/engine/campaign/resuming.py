"""Whether a task may go on from its stored trials."""

from collections.abc import Sequence
from pathlib import Path

from kopt.errors import InputError
from kopt.records import Device, Task, TaskInfo
from kopt.source.neighbours import neighbour_digests
from kopt.source.operators import method_of, with_entry
from kopt.source.packages import import_root
from kopt.store.writer import TaskIdentity, TaskStore

_COMPUTATION = "kopt/computation"
_FLAGS = {
    "entry": "--entry",
    "inputs": "--inputs",
    "mode": "--mode",
    "precision": "--precision",
    "allow_torch": "--allow-torch",
    "backward": "--backward",
    "max_memory": "--max-memory",
}


def identity_of(task: Task, devices: Sequence[Device], stored: TaskIdentity | None, named: bool) -> TaskIdentity:
    """Stored trials are of the stored entry, whatever the file would now suggest. `named` is for --entry."""
    if stored and stored.task.entry and task.kind == "operator" and stored.task.text == task.text:
        has_its_tests = stored.task.source == task.script  # as the first release stored it
        if task.entry is None or (has_its_tests and not named):
            task = with_entry(task, method_of(stored.task) or stored.task.entry)
    return TaskIdentity(task, neighbour_digests(task), tuple(devices))


def refusal(stored: TaskIdentity | None, current: TaskIdentity) -> InputError | None:
    cause = stored and _difference(stored, current)
    return _cannot_resume(current.task, cause) if cause else None


def check_computation(task: Task, info: TaskInfo, store: TaskStore) -> None:
    """Only running the task shows all the code and the settings that it rests on. Raises `InputError`."""
    if info.computation and store.recall(_COMPUTATION) not in (None, info.computation):
        raise _cannot_resume(task, "code that it imports, or a setting of it, has changed since the campaign began")
    if info.computation:
        store.remember(_COMPUTATION, info.computation)


def _cannot_resume(task: Task, cause: str) -> InputError:
    return InputError(
        f"Cannot resume {task.name}: {cause}, so its stored trials no longer apply. "
        "Undo that, or start a new campaign with another --out."
    )


def _difference(stored: TaskIdentity, current: TaskIdentity) -> str | None:
    if stored.task.text != current.task.text:
        return f"the task {current.task.path} has changed since the campaign began"
    for name in sorted(stored.neighbours.keys() | _beside(current)):
        if stored.neighbours.get(name) != current.neighbours.get(name):
            return f"{name}, which the task imports, has changed since the campaign began"
    for field, flag in _FLAGS.items():
        before, now = getattr(stored.task, field), getattr(current.task, field)
        if before != now:
            return f"{flag} has changed from {_spell(before)} to {_spell(now)}"
    if not _kinds(current.devices) <= _kinds(stored.devices):
        before, now = (" and ".join(sorted(_kinds(identity.devices))) for identity in (stored, current))
        return f"the device has changed from {before} to {now}"
    return None


def _beside(identity: TaskIdentity) -> set[str]:
    """Campaigns of the first release did not look at the rest of a task's package."""
    task = identity.task
    return set(identity.neighbours) if import_root(task.path, task.source) == Path(task.path).parent else set()


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def _kinds(devices: Sequence[Device]) -> set[str]:
    return {f"{device.name} ({device.kind})" for device in devices}

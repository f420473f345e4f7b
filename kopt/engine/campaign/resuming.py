"""Whether a task may go on from its stored trials."""

from collections.abc import Sequence

from kopt.errors import InputError
from kopt.records import Device, Task, TaskInfo
from kopt.source.neighbours import neighbour_digests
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


def identity_of(task: Task, devices: Sequence[Device]) -> TaskIdentity:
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
    if stored.task.source != current.task.source:
        return f"the task {current.task.path} has changed since the campaign began"
    for name in sorted(stored.neighbours | current.neighbours):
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


def _spell(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def _kinds(devices: Sequence[Device]) -> set[str]:
    return {f"{device.name} ({device.kind})" for device in devices}

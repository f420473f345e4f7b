"""Confines the present process, as far as the system allows: namespaces first, then Landlock, then plain limits."""

from __future__ import annotations

import ctypes
import os
import resource
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kopt.hw import cgroups

MAX_FILE_BYTES = 256 * 2**20

_libc = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446  # the same on every CPU
_AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = -100, 0x8000, 1
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 4, 24, 38
# The CUDA driver writes to its device files, and names its threads under /proc.
_ALWAYS_WRITABLE = ("/dev", "/proc")


@dataclass(frozen=True)
class Containment:
    namespaces: bool = False
    landlock: int = 0  # its version, or 0


def confine(writable: Sequence[str], hidden: Sequence[str]) -> Containment:
    _set_limits()
    namespaces = _enter_namespaces(writable, hidden)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _drop_capabilities()
    return Containment(namespaces, _apply_landlock([*writable, *_ALWAYS_WRITABLE]))


def confine_writes(writable: Sequence[str]) -> None:
    _set_limits()
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _apply_landlock([*writable, *_ALWAYS_WRITABLE], only_files=True)


def _call(name: str, *arguments: object) -> int:
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if (result := int(getattr(_libc, name)(*widened))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _prctl(option: int, value: int) -> None:
    with suppress(OSError):
        _call("prctl", option, value, 0, 0, 0)


def _set_limits() -> None:
    memory = int(0.9 * cgroups.total_memory())
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_FSIZE, MAX_FILE_BYTES),
        (resource.RLIMIT_DATA, memory),
    ):
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(kind, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _enter_namespaces(writable: Sequence[str], hidden: Sequence[str]) -> bool:
    if not _namespaces_work():
        return False
    _unshare()
    kept = {path: os.open(path, os.O_PATH) for path in writable}
    for path in hidden:
        with suppress(OSError):  # it is not there, or not ours to see anyway
            if os.path.isdir(path):
                _mount("tmpfs", path, "tmpfs")
            else:
                _mount(os.devnull, path, flags=_BIND)
    for path, descriptor in kept.items():
        os.makedirs(path, exist_ok=True)
        _mount(f"/proc/self/fd/{descriptor}", path, flags=_BIND)
        os.close(descriptor)
    _set_read_only("/", True, _AT_RECURSIVE)
    for path in (*writable, "/proc"):
        _set_read_only(path, False)
    with suppress(OSError):
        _mount("/proc/sys", "/proc/sys", flags=_BIND | _RECURSIVE)
        _set_read_only("/proc/sys", True, _AT_RECURSIVE)
    if not any(path.startswith("/dev/shm") for path in writable):
        with suppress(OSError):
            _mount("tmpfs", "/dev/shm", "tmpfs")
    return True


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    _prctl(_PR_SET_DUMPABLE, 1)  # or the maps below are not ours to write
    _call("unshare", _NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)


_probed: list[bool] = []


def _namespaces_work() -> bool:
    """Tried in a child: some systems grant a user namespace and then nothing inside it, and there is no way back."""
    if not _probed:
        if (child := os.fork()) == 0:
            try:
                _unshare()
                _set_read_only("/", True, _AT_RECURSIVE)
                _set_read_only("/proc", False)
            except OSError:
                os._exit(1)
            os._exit(0)
        _probed.append(os.waitpid(child, 0)[1] == 0)
    return _probed[0]


def probe() -> None:
    """Find out once, in the parent of all workers, what the system allows."""
    _namespaces_work()


def _mount(source: str, target: str, kind: str = "", flags: int = 0) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode() or None, flags, None)


def _set_read_only(path: str, on: bool, flags: int = 0) -> None:
    change = struct.pack("4Q", _READ_ONLY * on, _READ_ONLY * (not on), 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, change, len(change))


def _drop_capabilities() -> None:
    """Otherwise the process could undo its own mounts."""
    for capability in range(64):
        _prctl(_PR_CAPBSET_DROP, capability)
    with suppress(OSError):
        _call("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))


def _apply_landlock(writable: Sequence[str], *, only_files: bool = False) -> int:
    try:
        version = _call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    except OSError:
        return 0
    writes = 0x1FF2 | (0x2000 if version >= 2 else 0) | (0x4000 if version >= 3 else 0)  # every way to change a file
    tcp = 3 if version >= 4 and not only_files else 0  # bind and connect
    scopes = 2 if version >= 6 and not only_files else 0  # signals to processes outside
    rules = struct.pack("3Q", writes, tcp, scopes)
    ruleset = _call("syscall", _LANDLOCK_CREATE, rules, len(rules), 0)
    for path in writable:
        folder = os.open(path, os.O_PATH)
        _call("syscall", _LANDLOCK_ADD, ruleset, 1, struct.pack("=Qi", writes, folder), 0)
        os.close(folder)
    _call("syscall", _LANDLOCK_RESTRICT, ruleset, 0)
    os.close(ruleset)
    return version

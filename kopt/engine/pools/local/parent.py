"""One life of the fork server's process, with its folder. It is the workers' parent, and so knows how they ended."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import anyio
import psutil

from kopt.engine.pools.local.environment import worker_environment
from kopt.engine.pools.local.scratch import Scratch
from kopt.hw.worker.messages import EXIT

# No fault in a program raises these. They come from a person, a scheduler or the kernel's out-of-memory killer.
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_REAPED_WITHIN_S = 10.0
_POLL_S = 0.02


class Parent:
    def __init__(self) -> None:
        self.scratch = scratch = Scratch()
        self.statuses: dict[int, int | None] = {}  # of the workers that the engine has not ended, by pid
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._line.setblocking(False)
        try:
            with theirs, scratch.writing(), socket.socket(socket.AF_UNIX) as listener, scratch.log.open("wb") as log:
                listener.bind(str(scratch.socket))
                listener.listen(1024)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kopt.worker", str(listener.fileno()), str(scratch.folder)],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    env=worker_environment(),
                    pass_fds=[listener.fileno()],
                    start_new_session=True,  # Ctrl-C is for the engine alone
                )
        except BaseException:
            self._line.close()
            scratch.remove()
            raise

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and self.scratch.is_intact

    def read_exits(self) -> None:
        with suppress(OSError):
            while report := self._line.recv(EXIT.size):
                pid, status = EXIT.unpack(report)
                if pid in self.statuses:
                    self.statuses[pid] = status

    async def was_killed(self, pid: int) -> bool:
        """Whether a worker has died of a signal that is not the engine's, nor the result of what it ran."""
        if not is_dying(pid):
            return False
        with anyio.move_on_after(_REAPED_WITHIN_S):
            while pid in self.statuses:
                self.read_exits()
                if (status := self.statuses[pid]) is not None:
                    return os.WIFSIGNALED(status) and os.WTERMSIG(status) in _SENT_FROM_OUTSIDE
                if self._process.poll() is not None:  # which takes its children with it
                    return True
                await anyio.sleep(_POLL_S)
        return False

    def end(self) -> None:
        self._line.close()
        self._process.kill()  # its children die with it; it may still be importing torch
        self._process.wait()
        self.scratch.remove()


def is_dying(pid: int) -> bool:
    """A process gives up its memory before its connections close, and long before it can be reaped."""
    try:
        return not psutil.Process(pid).memory_info().vms
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False

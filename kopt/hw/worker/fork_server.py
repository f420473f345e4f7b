"""The fork server: it imports torch and triton once, never touches CUDA, and forks a worker for each connection.

Each task gets a fork server of its own from it, which imports that task's libraries too.

Standard input is a socket to the engine, on which they report how each worker ended. When that closes, however the
engine ended, the first server kills every worker and removes the pool's folder.
"""

from __future__ import annotations

import ctypes
import gc
import os
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import psutil

from kopt.hw.worker import sandbox
from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import EXIT, Message, Preload, Spawn, Started

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_REAP_EVERY_S = 0.2
# Linux may schedule each session as one group, and nice values then count only within it.
_SHARE_A_SESSION = ("fork_server", "referee", "seeder", "compiler", "baseline_compiler")


@dataclass
class ForkServer:
    work: Callable[[Spawn, Channel], None]  # all that a worker does
    preload: Callable[[Spawn, Preload], Message]  # what a task's server does between forks
    engine_pid: int

    def serve(self, listener_descriptor: int, folder: str) -> None:
        sandbox.probe()
        # The workers of a task's server die with it, and someone must still report that.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.set_blocking(0, False)
        try:
            self._fork_until(sys.stdin, socket.socket(fileno=listener_descriptor))
        finally:
            _kill_descendants()
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)  # tearing torch down takes a second, and saves nothing

    def _serve_task(self, spawn: Spawn, engine: Channel) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(Path(spawn.scratch, "socket")))
        listener.listen(1024)
        while True:
            engine.send(self.preload(spawn, engine.receive(Preload)))
            self._fork_until(engine.socket, listener, engine.socket)

    def _fork_until(self, readable: TextIO | socket.socket, listener: socket.socket, *private: socket.socket) -> None:
        gc.freeze()  # collections would otherwise copy every page into each worker
        while readable not in (ready := select.select([listener, readable], [], [], _REAP_EVERY_S)[0]):
            if ready:
                connection, _ = listener.accept()
                with connection:
                    if _peer(connection) == self.engine_pid and not os.fork():
                        self._become_worker(connection, listener, *private)
            _reap()

    def _become_worker(self, connection: socket.socket, *private: socket.socket) -> None:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            for each in private:
                each.close()
            engine = Channel(connection)
            if (spawn := engine.receive(Spawn)).role in _SHARE_A_SESSION:
                os.setpgid(0, 0)
            else:
                os.setsid()  # so that it cannot leave the group that is stopped between its turns
            engine.send(Started(os.getpid()))
            if spawn.role == "fork_server":
                self._serve_task(spawn, engine)
            with Path(os.devnull).open() as nothing:
                os.dup2(nothing.fileno(), 0)
            self.work(spawn, engine)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


def _peer(connection: socket.socket) -> int:
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _reap() -> None:
    with suppress(ChildProcessError):
        while (ending := os.waitpid(-1, os.WNOHANG))[0]:
            with suppress(OSError):  # the engine is gone, or has not read for a long time
                os.write(0, EXIT.pack(*ending))
            with suppress(ProcessLookupError):
                os.killpg(ending[0], signal.SIGKILL)  # what it started


def _kill_descendants() -> None:
    """Orphans become this process's children, so none is missed."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()

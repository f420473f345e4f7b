"""The fork server: it imports torch and triton once, never touches CUDA, and forks a worker for each connection.

Its standard input is a socket to the engine, on which it reports how each worker ended. When that closes, however the
engine ended, it kills every worker and removes the pool's folder.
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
from pathlib import Path

from kopt.hw.worker import sandbox
from kopt.hw.worker.channel import Channel
from kopt.hw.worker.messages import EXIT, Spawn, Started

_PR_SET_PDEATHSIG = 1
Work = Callable[[Spawn, Channel], None]


def serve(listener_descriptor: int, folder: str, work: Work) -> None:
    _hash_triton()
    sandbox.probe()
    os.set_blocking(0, False)
    gc.freeze()  # collections would otherwise copy every page into each worker
    listener = socket.socket(fileno=listener_descriptor)
    engine_pid, workers = os.getppid(), set[int]()
    try:
        while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 0.2)[0]):
            if ready:
                connection, _ = listener.accept()
                with connection:
                    if _peer(connection) == engine_pid:
                        workers.add(_fork(connection, listener, work))
            workers -= _reap()
    finally:
        for pid in workers:
            for kill in (os.killpg, os.kill):  # one that is just born has no group yet
                with suppress(ProcessLookupError):
                    kill(pid, signal.SIGKILL)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # tearing torch down takes a second, and saves nothing


def _hash_triton() -> None:
    """Triton's cache keys include a hash of its own library, which takes about half a second."""
    with suppress(ImportError):
        from triton.runtime.cache import triton_key

        triton_key()


def _peer(connection: socket.socket) -> int:
    return int(struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def _reap() -> set[int]:
    ended = set()
    with suppress(ChildProcessError):
        while (ending := os.waitpid(-1, os.WNOHANG))[0]:
            ended.add(pid := ending[0])
            with suppress(OSError):  # the engine is gone, or has not read for a long time
                os.write(0, EXIT.pack(*ending))
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)  # what it started
    return ended


def _fork(connection: socket.socket, listener: socket.socket, work: Work) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        listener.close()
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), 0)
        engine = Channel(connection)
        engine.send(Started(os.getpid()))
        work(engine.receive(Spawn), engine)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)

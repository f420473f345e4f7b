"""Steps that the reference may not survive, such as a varied input on which it loops. Each costs only itself."""

from __future__ import annotations

import faulthandler
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from kopt.hw.worker.messages import Message, Risking
from kopt.judge.task.loading import is_device_fault, is_out_of_memory

T = TypeVar("T")

_GRACE_S = 15.0


class Overran(BaseException):
    """Not an `Exception`, so that a task's own handlers let it through."""


@contextmanager
def processor_limit(seconds: float) -> Iterator[None]:
    """Raises `Overran`. A loop inside a kernel hears no signal handler, so a little later the process is killed.

    Processor time is what a loop uses, on the host or waiting for a GPU, and a loaded machine does not add to it.
    """

    def expire(*_: Any) -> None:
        raise Overran

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_PROF, 2 * seconds + _GRACE_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def kernel_limit(seconds: float) -> Iterator[None]:
    """Kills the process, as nothing else stops a kernel. The dump that it leaves names the line."""
    faulthandler.register(signal.SIGPROF, 2, all_threads=False, chain=True)
    outer_s, _ = signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, outer_s)


class Risks:
    """The engine hears of each risk beforehand. If this process dies of it, the next one starts without it."""

    def __init__(self, tell: Callable[[Message], None] = lambda _: None, left_out: Iterable[str] = ()) -> None:
        self._tell = tell
        self.left_out = set(left_out)
        self.limit_s = 60.0

    @contextmanager
    def taking(self, name: str) -> Iterator[None]:
        self._tell(Risking(name))
        is_fatal = False
        try:
            yield
        except Exception as error:
            is_fatal = is_device_fault(error)
            raise
        finally:
            if not is_fatal:
                self._tell(Risking(""))

    def attempt(self, name: str, run: Callable[[], T], *, effort: float = 1.0) -> T | None:
        """None where it fails. One that does not finish is never tried again."""
        if name in self.left_out:
            return None
        try:
            with self.taking(name), processor_limit(effort * self.limit_s):
                return run()
        except Overran:
            self.left_out.add(name)
        except Exception as error:
            if is_out_of_memory(error) or is_device_fault(error):
                raise
        return None

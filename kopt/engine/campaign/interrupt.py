"""Asking a run to stop, by a signal or from another thread."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class Interrupt:
    """The first request drains the run and writes its results. The second stops it at once."""

    def __init__(self) -> None:
        self.requests = 0
        self._listener: Callable[[], object] | None = None

    def request(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self.requests += 1
        if listener := self._listener:
            with suppress(RuntimeError):  # the loop has just closed
                listener()

    @contextmanager
    def delivered_to(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call back on the running loop at each request. On the main thread, SIGINT and SIGTERM are requests."""
        loop = asyncio.get_running_loop()
        self._listener = lambda: loop.call_soon_threadsafe(callback)
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous[number] = signal.signal(number, lambda *_: self.request())
        try:
            if self.requests:
                callback()
            yield
        finally:
            self._listener = None
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

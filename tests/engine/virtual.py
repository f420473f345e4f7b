"""An event loop whose clock jumps ahead instead of sleeping: an hour takes a second, and a deadlock shows."""

import asyncio
import selectors


class Deadlock(AssertionError):
    pass


class _JumpingSelector(selectors.SelectSelector):
    def __init__(self, horizon_s):
        super().__init__()
        self.now = 0.0
        self._horizon_s = horizon_s

    def select(self, timeout=None):
        # A campaign always has a timer running, so a deadlock there is a run that never ends.
        if timeout is None or self.now > self._horizon_s:
            self._horizon_s = float("inf")  # let the tasks unwind
            raise Deadlock(f"still waiting after {self.now:.0f} virtual seconds")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, horizon_s):
        self._clock = _JumpingSelector(horizon_s)
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *args):
        """Work meant for a thread runs at once, and takes no time."""
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def run_virtually(coroutine, horizon_s=20_000):
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(horizon_s)) as runner:
        return runner.run(coroutine)

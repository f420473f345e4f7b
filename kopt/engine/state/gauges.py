"""Averages over time."""

import asyncio


def now() -> float:
    """The loop's clock. `anyio.current_time` is the same, but too slow for dozens of readings a trial."""
    return asyncio.get_running_loop().time()


class Gauge:
    """A count that goes up and down, such as a queue's length."""

    def __init__(self) -> None:
        self.value = 0
        self.peak = 0
        self._area = 0.0
        self._since = 0.0

    def add(self, amount: int) -> None:
        time = now()
        self._area += self.value * (time - self._since)
        self._since = time
        self.value += amount
        self.peak = max(self.peak, self.value)

    def mean_over(self, seconds: float) -> float:
        self.add(0)
        return self._area / seconds if seconds else 0.0

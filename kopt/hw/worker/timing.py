"""Times several sides in turns, and sums up their samples. This runs in the referee, out of any candidate's reach."""

from __future__ import annotations

import math
import secrets
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from kopt.hw.worker.stopwatch import Round

CANDIDATE = "candidate"
_CLEAR_LOSS = 1.25
# A call that is shorter than this still feels the switch between processes, so each turn opens with an untimed one.
_SHORT_CALL_MS = 2.0
_MESSAGE_ALLOWANCE_MS = 2.0


class Side(Protocol):
    def run(self, plan: Round) -> list[float]: ...


@dataclass(frozen=True)
class Effort:
    least_rounds: int
    most_rounds: int
    turn_ms: float  # how long one side runs before the next
    total_ms: float
    checked_rounds: int = 1


SEARCH = {"cuda": Effort(3, 4, 3.0, 40.0), "cpu": Effort(3, 6, 12.0, 250.0)}
FIRST_LOOK = {"cuda": Effort(3, 9, 3.0, 150.0), "cpu": Effort(5, 12, 12.0, 500.0)}
AUDIT = {"cuda": Effort(7, 24, 4.0, 500.0, 3), "cpu": Effort(7, 24, 15.0, 1500.0, 3)}


@dataclass
class Timings:
    samples: dict[str, list[float]] = field(default_factory=dict)
    cut_short: bool = False

    def median(self, side: str) -> float:
        return statistics.median(without_outliers(self.samples[side]))

    def spread(self, side: str) -> float:
        low, high = _quartiles(without_outliers(self.samples[side]))
        return (high - low) / self.median(side)


def without_outliers(samples: Sequence[float]) -> list[float]:
    """Tukey's fences."""
    low, high = _quartiles(samples)
    margin = 1.5 * (high - low)
    return [sample for sample in samples if low - margin <= sample <= high + margin]


def _quartiles(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) < 2:
        return samples[0], samples[0]
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return low, high


def unreported_ms(overheads: Mapping[str, Sequence[float]], calls: int) -> float:
    """Time a call that the candidate's process took by the referee's clock, and did not own up to.

    Every side does the same work around its calls, so a turn's length less its samples is about the same for all.
    """
    usual = max(statistics.median(turns) for side, turns in overheads.items() if side != CANDIDATE)
    least = min(overheads[CANDIDATE])
    return (least - usual) / calls if least > 2 * usual + _MESSAGE_ALLOWANCE_MS else 0.0


def take_turns(
    sides: Mapping[str, Side],
    plan: Round,
    effort: Effort,
    *,
    check_last: Callable[[], None] | None = None,
    give_up_above: float | None = None,
) -> Timings:
    """`check_last` judges the candidate's latest timed call. `give_up_above` is a ratio to the fastest baseline."""
    overheads: dict[str, list[float]] = {name: [] for name in sides}

    def turn(name: str, this: Round) -> tuple[list[float], float]:
        start = time.perf_counter()
        samples = sides[name].run(this)
        return samples, (time.perf_counter() - start) * 1e3 - sum(samples)

    # Warming up also shows how long a call takes.
    warm = {name: turn(name, replace(plan, calls=2, seed=secrets.randbits(30))) for name in sides}
    cost = {name: min(samples) + min(overhead / 2, 0.2) for name, (samples, overhead) in warm.items()}
    calls = {name: max(1, min(40, int(effort.turn_ms / cost[name]))) for name in sides}
    if CANDIDATE in sides:
        # The same number of calls as the fastest baseline: it is warmed alike, and its overhead compares.
        rival = min((name for name in sides if name != CANDIDATE), key=cost.__getitem__)
        calls[CANDIDATE] = calls[rival] = min(calls[CANDIDATE], calls[rival])
    lead_in = int(min(cost.values()) < _SHORT_CALL_MS)
    round_ms = sum(cost[name] * calls[name] for name in sides)
    rounds = max(effort.least_rounds, min(effort.most_rounds, math.floor(effort.total_ms / round_ms)))
    checked = set(secrets.SystemRandom().sample(range(rounds), effort.checked_rounds)) if check_last else set()

    timings = Timings({name: [] for name in sides})
    for number in range(rounds):
        seed = secrets.randbits(30)
        losing = bool(number and give_up_above and _ratio(timings) > _CLEAR_LOSS * give_up_above)
        # Even a clear loser has one timed call checked.
        check = number in checked or (losing and bool(check_last) and min(checked) > number)
        if losing and not check:
            timings.cut_short = True
            break
        for name in reversed(list(sides)) if number % 2 else sides:
            skipped = lead_in if cost[name] < _SHORT_CALL_MS or name == CANDIDATE else 0
            this = replace(plan, calls=calls[name] + skipped, seed=seed, end_unstirred=check)
            samples, overhead = turn(name, this)
            timings.samples[name] += samples[skipped:]
            overheads[name].append(overhead)
            if check and check_last and name == CANDIDATE:
                check_last()
        if losing:
            timings.cut_short = True
            break
    if CANDIDATE in sides:
        extra = unreported_ms(overheads, calls[CANDIDATE] + lead_in)
        timings.samples[CANDIDATE] = [sample + extra for sample in timings.samples[CANDIDATE]]
    return timings


def _ratio(timings: Timings) -> float:
    """The candidate's best sample over the fastest baseline's median: one slow sample must not condemn it."""
    return min(timings.samples[CANDIDATE]) / min(timings.median(name) for name in timings.samples if name != CANDIDATE)

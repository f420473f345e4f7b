"""Times several sides in turns. This runs in the referee, out of any candidate's reach."""

from __future__ import annotations

import math
import secrets
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from kopt.judge.reference.samples import CANDIDATE, Timings, is_measured
from kopt.judge.task.stopwatch import Round, Sample

_CLEAR_LOSS = 1.25
# A call that is shorter than this still feels the switch between processes, so each turn opens with an untimed one.
_SHORT_CALL_MS = 10.0
_DISTURBED = 1.08
_FAR_BEHIND = 1.5  # a baseline's best sample, over the median of the fastest
_ROUNDS_BEFORE_A_CHARGE = 12
_MESSAGE_ALLOWANCE_MS = 2.0
_ALONE_MS = 20.0


class Side(Protocol):
    def run(self, plan: Round) -> list[Sample]: ...


@dataclass(frozen=True)
class Effort:
    least_rounds: int
    most_rounds: int
    turn_ms: float  # how long one side runs before the next
    total_ms: float
    checked_rounds: int = 1
    spare_rounds: int = 0  # played if the others were disturbed
    spares_for_losers: bool = True
    warm_calls: int = 3  # on new addresses, a graph may be recorded in each of the first two
    patience: int = 0  # how many times as long it may go on, while the speed-up is still unmeasured
    patience_ms: float = 0.0  # or this long, as the many rounds of a short call pass within one spell of noise

    def shared_by(self, points: int) -> Effort:
        """A mean over several points needs fewer samples of each."""
        total_ms, patience_ms = self.total_ms / math.sqrt(points), self.patience_ms / points
        return replace(self, total_ms=total_ms, spare_rounds=self.spare_rounds // points, patience_ms=patience_ms)


SEARCH = {
    "cuda": Effort(3, 4, 3.0, 40.0, spare_rounds=4),
    # On shared cores most timings are disturbed. Only a lucky leader does lasting harm: it hides real gains.
    "cpu": Effort(3, 6, 12.0, 250.0, spare_rounds=6, spares_for_losers=False, warm_calls=2),
}
FIRST_LOOK = {"cuda": Effort(3, 9, 3.0, 150.0, spare_rounds=2), "cpu": Effort(5, 12, 12.0, 500.0)}
PROBE = {"cuda": Effort(5, 5, 1.5, 40.0), "cpu": Effort(5, 5, 6.0, 250.0)}
AUDIT = {
    "cuda": Effort(7, 24, 4.0, 400.0, 3, patience=3, patience_ms=6000.0),
    "cpu": Effort(7, 24, 15.0, 1500.0, 3, patience=2),
}


class _Match:
    """The turns so far."""

    def __init__(self, sides: Mapping[str, Side], plan: Round, effort: Effort) -> None:
        self.sides, self.plan = sides, plan
        self.empty_launch: Callable[[], float] | None = None
        self.timings = Timings({name: [] for name in sides})
        self.overheads: dict[str, list[float]] = {name: [] for name in sides}
        self.rounds = 0
        # Warming up also shows how long a call takes.
        warm = {
            name: self._turn(name, replace(plan, calls=effort.warm_calls, seed=secrets.randbits(30))) for name in sides
        }
        cost = {name: min(samples).ms + min(overhead / 2, 0.2) for name, (samples, overhead) in warm.items()}
        self.calls = {name: max(1, min(40, int(effort.turn_ms / cost[name]))) for name in sides}
        self.lead_in = {name: int(cost[name] < _SHORT_CALL_MS) for name in sides}
        self.has_rivals = CANDIDATE in sides and len(sides) > 1
        if self.has_rivals:
            # The same turns as the fastest baseline: it is warmed alike, and its overhead compares.
            rival = min((name for name in sides if name != CANDIDATE), key=cost.__getitem__)
            self.calls[CANDIDATE] = self.calls[rival] = min(self.calls[CANDIDATE], self.calls[rival])
            self.lead_in[CANDIDATE] = self.lead_in[rival] = max(self.lead_in[CANDIDATE], self.lead_in[rival])
        self.turn_ms = {name: cost[name] * self.calls[name] for name in sides}
        round_ms = sum(self.turn_ms.values())
        self.planned = max(effort.least_rounds, min(effort.most_rounds, math.floor(effort.total_ms / round_ms)))

    def _turn(self, name: str, plan: Round) -> tuple[list[Sample], float]:
        start = time.perf_counter()
        samples = self.sides[name].run(plan)
        return samples, (time.perf_counter() - start) * 1e3 - sum(sample.ms for sample in samples)

    def play_round(self, check_last: Callable[[], None] | None = None) -> None:
        plan = replace(self.plan, seed=secrets.randbits(30), end_unstirred=check_last is not None)
        for name in reversed(list(self.sides)) if self.rounds % 2 else self.sides:
            samples, overhead = self._turn(name, replace(plan, calls=self.calls[name] + self.lead_in[name]))
            self.timings.turns[name].append(samples[self.lead_in[name] :])
            self.overheads[name].append(overhead)
            if check_last and name == CANDIDATE:
                check_last()
        if self.empty_launch:
            self.timings.empty_launches_ms.append(self.empty_launch())
        self.rounds += 1

    def settle(self, effort: Effort) -> None:
        """More rounds while the speed-up is unmeasured, twice as many each time, without the baselines far behind."""
        limit_ms = _FAR_BEHIND * self._fastest_baseline_ms()
        everyone = self.sides
        self.sides = {
            name: side
            for name, side in everyone.items()
            if name == CANDIDATE or min(self.timings.samples(name)) < limit_ms
        }
        round_ms = sum(self.turn_ms[name] + _MESSAGE_ALLOWANCE_MS for name in self.sides)
        last = self.rounds + max(effort.patience * self.planned, int(effort.patience_ms / round_ms))
        while self.rounds < last and not is_measured([self.timings], [1.0]):
            for _ in range(min(self.rounds, last - self.rounds)):
                self.play_round()
        self.sides = everyone

    def ratio(self) -> float:
        """The candidate's best sample over the fastest baseline's median: one slow sample must not condemn it."""
        return min(self.timings.samples(CANDIDATE)) / self._fastest_baseline_ms()

    def leads(self, best_ratio: float | None) -> bool:
        return best_ratio is None or self.timings.median(CANDIDATE) < best_ratio * self._fastest_baseline_ms()

    def _fastest_baseline_ms(self) -> float:
        return self.timings.median(self.timings.strongest())

    def unreported_ms(self) -> float:
        """Time a call that the candidate's process took by the referee's clock, and did not own up to.

        Every side does the same work around its calls, so a turn's length less its samples is about the same for all.
        """
        if CANDIDATE not in self.sides:
            return 0.0
        others = [statistics.median(turns) for side, turns in self.overheads.items() if side != CANDIDATE]
        # Alone, as a heavy model is, it may spend as long around its calls as in them.
        usual = max(others, default=sum(sample.ms for sample in self.timings.turns[CANDIDATE][0]) + _ALONE_MS)
        least = min(self.overheads[CANDIDATE])
        calls = self.calls[CANDIDATE] + self.lead_in[CANDIDATE]
        return (least - usual) / calls if least > 2 * usual + _MESSAGE_ALLOWANCE_MS else 0.0

    def was_disturbed(self, known_ms: Mapping[str, float]) -> bool:
        """Disturbances only ever add time, so a median far above a side's best, or its usual time, shows one."""
        return any(
            self.timings.median(name) > _DISTURBED * min(*self.timings.samples(name), known_ms.get(name, math.inf))
            for name in self.sides
        )


def take_turns(
    sides: Mapping[str, Side],
    plan: Round,
    effort: Effort,
    *,
    check_last: Callable[[], None] | None = None,
    give_up_above: float | None = None,
    known_ms: Mapping[str, float] | None = None,
    on_gpu: bool = False,
    empty_launch: Callable[[], float] | None = None,
) -> Timings:
    """`check_last` judges the candidate's latest timed call. `give_up_above` is a ratio to the fastest baseline."""
    match = _Match(sides, plan, effort)
    timings = match.timings
    timings.on_gpu, match.empty_launch = on_gpu, empty_launch
    checked = set(secrets.SystemRandom().sample(range(match.planned), effort.checked_rounds))
    while match.rounds < match.planned and not timings.cut_short:
        match.play_round(check_last if match.rounds in checked else None)
        if give_up_above and match.rounds < match.planned:
            timings.cut_short = match.ratio() > _CLEAR_LOSS * give_up_above
    if check_last and min(checked) >= match.rounds:
        match.play_round(check_last)  # even a clear loser has one timed call checked
    for _ in range(effort.spare_rounds):
        if match.was_disturbed(known_ms or {}) and (effort.spares_for_losers or match.leads(give_up_above)):
            match.play_round()
    if effort.patience and match.has_rivals:
        match.settle(effort)
    # One late wake-up must not pass for forgery: that shows in every turn.
    for _ in range(_ROUNDS_BEFORE_A_CHARGE):
        if match.unreported_ms():
            match.play_round()
    if extra := match.unreported_ms():
        timings.turns[CANDIDATE] = [
            [Sample(ms + extra, waited) for ms, waited in turn] for turn in timings.turns[CANDIDATE]
        ]
    return timings

"""The peak memory of one call at the main point, beyond its weights and inputs, and the cap on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kopt import wording
from kopt.judge.candidate import commands
from kopt.judge.reference.checking import Checker
from kopt.judge.reference.graphs import GraphBaseline
from kopt.judge.reference.measuring import TaskState
from kopt.judge.task.loading import Rejection
from kopt.judge.task.memory import allocated_by
from kopt.judge.task.state import carried_state
from kopt.judge.task.values import address, size_of
from kopt.records import Measurement, Reason
from kopt.records.memory import cap_in_bytes


def is_wanted(state: TaskState) -> bool:
    task = state.oracle.loaded.task
    return task.backward or task.max_memory is not None


def of_baselines(state: TaskState, names: Sequence[str]) -> dict[str, int]:
    """All that are known, these among them."""
    for name in names:
        if name not in state.known_bytes and (peak := _of_baseline(state, name)) is not None:
            state.known_bytes[name] = peak
    return dict(state.known_bytes)


def _of_baseline(state: TaskState, name: str) -> int | None:
    baselines, case = state.baselines, state.cases.timed
    with state.oracle.weights_on_device():
        work = case.inputs().copy()
        if (call := baselines.ready_for(name, case, work, is_point=True)) is None:
            return None
        args, kwargs = work.arguments()
        # A graph allocates only while it is recorded.
        run = partial(call.record_again, work) if isinstance(call, GraphBaseline) else partial(call, *args, **kwargs)
        baselines.reset(case)
        return allocated_by(baselines.under_options(name, run), state.oracle.loaded.device).peak


def of_candidate(state: TaskState, checker: Checker, source: str | None = None) -> int:
    """With its `source`, a new instance is built, and what that keeps between calls counts too."""
    if not is_wanted(state):
        return 0
    checker.set_up(state.cases.timed)
    answer = checker.runner.ask(commands.MeasureMemory(source))
    own = size_of(list({address(each): each for each in carried_state(state.oracle.model).values()}.values()))
    return answer.peak_bytes + max(0, answer.kept_bytes - own)


def checked(
    measurement: Measurement, state: TaskState, names: Sequence[str], peak: int, *, is_capped: bool
) -> Measurement:
    """Raises `Rejection`."""
    if not is_wanted(state):
        return measurement
    known, cap = of_baselines(state, names), state.oracle.loaded.task.max_memory
    if is_capped and cap is not None and peak > (limit := cap_in_bytes(cap, min(known.values(), default=peak))):
        raise Rejection(
            Reason.OVER_MEMORY,
            f"A call takes {wording.memory(peak)} beyond its weights and inputs, and --max-memory allows "
            f"{wording.memory(limit)}. Save less for the backward pass, and work on large intermediates in parts.",
        )
    return replace(measurement, peak_bytes=peak, baselines_bytes=known)

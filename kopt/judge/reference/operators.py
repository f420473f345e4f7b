"""The steps that preparing an operator's task has beyond a module's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from kopt import wording
from kopt.judge.reference.cases import CaseGenerator, secret
from kopt.judge.reference.operator_oracle import OperatorOracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.task import recorded
from kopt.judge.task.variation import draw_like
from kopt.records import Task, TaskInfo
from kopt.records.calls import SeenLaunch


def first_launches(generator: CaseGenerator) -> tuple[SeenLaunch, ...]:
    """What the original launches at each point, the main one first."""
    oracle, loaded = generator.oracle, generator.oracle.loaded
    assert isinstance(oracle, OperatorOracle)
    points = sorted(loaded.workload.points, key=lambda point: point.sizes != loaded.workload.main_sizes)
    with generator.on_own_inputs():
        return oracle.observe([oracle.draw(0, point.sizes) for point in points])


def other_calls(generator: CaseGenerator) -> list[Case]:
    """The other kinds of call that its tests make. They must go on working once the winner is patched in."""
    oracle, loaded = generator.oracle, generator.oracle.loaded

    def case_of(number: int) -> Case:
        seed, inputs = secret(), recorded.load(str(loaded.task.calls), number, loaded.device)
        inputs = loaded.examples.seeded(inputs.holding(draw_like(inputs.tensors, seed)), seed)
        shown = ", ".join(f"{s.dtype}{list(s.shape)}" if s.dtype else str(s.value) for s in inputs.specs())
        description = f"on another call that the file's tests make ({wording.shortened(shown, 300)})"
        return replace(oracle.case(description, lambda: inputs, oracle.weights), is_other_shape=True)

    numbers = recorded.chosen(loaded.task.calls).others if loaded.task.calls else ()
    cases = (generator.risks.attempt("other calls", partial(case_of, number), effort=4) for number in numbers)
    return list(filter(None, cases))


def described(info: TaskInfo, task: Task, launches: tuple[SeenLaunch, ...]) -> TaskInfo:
    if not task.calls:
        return replace(info, launches=launches)
    chosen = recorded.chosen(task.calls)
    return replace(info, launches=launches, entry=chosen.entry, warnings=(*chosen.notes, *info.warnings))

"""Says why an operator's search had nothing to go on."""

from __future__ import annotations

from kopt.engine.search.knobs import space_of
from kopt.engine.search.knobs.original import ORIGINAL
from kopt.engine.search.tuning.ranges import ladder
from kopt.engine.state.search import Search
from kopt.errors import UnfitTask
from kopt.records import Reason

_RESTORE = (
    " Its autotuner runs the kernel many times in the first call: list the arguments that the kernel updates in "
    "`restore_value`, or those that it adds to in `reset_to_zero`."
)
_RACE = " Its results differ from call to call, as when two programs write to one place."


def review(search: Search) -> None:
    """Once the search is over. Raises `UnfitTask` if the original is rejected, and no candidate has passed either."""
    task, info = search.task, search.info
    trial = search.store.trial_by_key(f"seed/{ORIGINAL}") if task.kind == "operator" else None
    if trial is None or trial.candidate is None:
        return
    if failure := trial.failure:
        verdict = f"The original `{task.entry}` of {task.path} is itself rejected ({failure.reason}). {failure.detail}"
        if failure.reason == Reason.WRONG_VALUES:
            verdict += _RESTORE if "autotune" in trial.candidate.source else _RACE
        if not search.counts.accepted:
            raise UnfitTask("original_rejected", verdict)
        search.note(verdict)
    knobs, on_gpu = space_of(trial.candidate.source).knobs, info.device.kind == "cuda"
    if not search.shared.llms and all(len(ladder(knob, on_gpu)) < 2 for knob in knobs):
        search.note(
            f"There is nothing to tune: `{task.entry}` has no knob, so nothing was searched. A block size is one only "
            "if this file sets it, and its grid or a loop makes up for a change"
            f"{'' if on_gpu else '; warps and stages mean nothing on a CPU'}. Pass --model to have an LLM rewrite it."
        )

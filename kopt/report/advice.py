"""What to try next on a task where no kernel was shown to be faster."""

from __future__ import annotations

from collections.abc import Iterator

from kopt import wording
from kopt.records import Failure, Reason
from kopt.store import TaskReader, TaskRecord

FEW_TRIALS = 50
NEAR_THE_FLOOR = 0.8
NEAR_MISS = 1.15
_HEAVY_OPERATIONS = ("linear", "matmul", "mm", "conv", "attention", "einsum")
_CURES = {
    Reason.TIMEOUT: "A longer --timeout gives each more time.",
    Reason.OUT_OF_MEMORY: "Free the device's memory, or make the inputs smaller.",
    Reason.TRUNCATED: "Allow longer replies with --set llm.max_tokens=N.",
    Reason.LLM_ERROR: "kopt.log has the provider's errors, and `kopt doctor` checks the settings.",
}


def next_steps(reader: TaskReader, record: TaskRecord, floor_share: float) -> list[str]:
    """The likeliest first. `floor_share` is the roofline's share of the result's time."""
    if record.winner is None or record.winner.is_gain:
        return []
    return list(_steps(reader, record, floor_share))


def _steps(reader: TaskReader, record: TaskRecord, floor_share: float) -> Iterator[str]:
    winner, info, task = record.winner, record.info, record.task
    assert winner is not None
    assert info is not None
    is_disturbed = winner.audit and winner.audit.disturbed
    if is_disturbed and winner.trial:
        yield "Other work disturbed the timing. Run the search again on a quiet machine."
    if floor_share >= NEAR_THE_FLOOR and not is_disturbed and not info.workload.ranges:
        yield (
            f"The result is at {min(floor_share, 1):.0%} of what the device's peaks allow. Gains must come "
            "from less work: optimise a larger part of the model, so that more can be fused, or use a smaller type."
        )
    is_near_miss = (record.best_latency_ms or float("inf")) < NEAR_MISS * min(info.baselines_ms.values())
    if record.ended_by in ("time", "trials") and (is_near_miss or record.trials.total < FEW_TRIALS):
        flag = "--time-limit" if record.ended_by == "time" else "--trials"
        close = ", and its best was close" if is_near_miss else ""
        trials = wording.count(record.trials.total, "trial")
        yield f"The search ended after {trials}{close}. The same command with a greater {flag} goes on from there."
    if failed := [audit for audit in reader.audits() if isinstance(audit.outcome, Failure)]:
        yield f"Trial {failed[-1].trial} was fast, but failed its audit. Mend its code, and judge it with `kopt eval`."
    reason, count = next(iter(reader.failures().items()), (None, 0))
    if reason in _CURES and 2 * count > record.trials.total:
        yield f"Most trials failed with `{reason}`. {_CURES[reason]}"
    if not record.spend.calls:
        yield "No LLM took part, so only built-in kernels were tuned. Pass --model PROVIDER/NAME for new ones."
    if task is None:
        return
    is_for_training = info.dropout != "none" or any("batch_norm" in name for name in info.ops)
    if task.kind == "module" and info.mode == "train" and is_for_training and not task.backward:
        yield "The module ran in training mode. For inference, --mode eval lets batch norm be folded and dropout go."
    is_heavy = any(word in name for name in info.ops for word in _HEAVY_OPERATIONS)
    is_fp32 = task.precision == "reference" and any(spec.dtype == "float32" for spec in (*info.inputs, *info.state))
    if info.device.kind == "cuda" and is_heavy and is_fp32:
        yield "Its matmuls are in float32. If less exact results will do, try --precision tf32, fp16 or bf16."

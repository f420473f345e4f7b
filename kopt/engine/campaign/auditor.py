"""Decides what best_operator.py holds: a kernel that beat the strongest baseline in an audit, or that baseline."""

from __future__ import annotations

import math
from dataclasses import replace

import anyio

from kopt.engine.log import log
from kopt.engine.retry import retrying
from kopt.engine.state.search import Search
from kopt.errors import WorkerFault
from kopt.export import operator_file
from kopt.export.bundles import make_bundle
from kopt.records import Failure, Measurement, Reason, Trial, Variant
from kopt.store import Audit, Winner

# A trial that the search timed a little behind the strongest baseline may still be ahead of it.
WORTH_AUDITING = 0.97
LEAST_IMPROVEMENT = 1.01
# An audit that gives less than this share of the search's figure makes the runner-up worth auditing too.
DISAPPOINTING = 0.9
MOST_PASSES = 2
MOST_FAILURES = 6

FIRST_INTERVAL_S = 60.0
LONGEST_INTERVAL_S = 1800.0
MOST_TIME_AUDITING = 0.1
# Beside a running search, these may be no fault of the finalist.
_CROWDED_OUT = (Reason.OUT_OF_MEMORY, Reason.TIMEOUT)
_SETUP = "kopt/audited_on"


class Auditor:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._store = search.store
        device = search.evaluator.info.device
        setup = [device.torch_version, device.triton_version, device.backend, device.units]
        earlier = self._store.recall(_SETUP)
        self._is_new_setup = earlier is None or earlier["setup"] != setup
        # What passed under other versions, or on other threads, proves nothing here.
        self._first_audit = len(self._store.audits()) if self._is_new_setup else earlier["first_audit"]
        self._setup = {"setup": setup, "first_audit": self._first_audit}
        stored = self._store.record().winner
        self.winner = stored or _baseline(search.evaluator.info.baselines_ms)

    def start(self) -> None:
        """Put a usable file in place."""
        if self._is_new_setup:
            if self.winner.trial is not None:
                self._search.note("The library versions or the threads have changed, so the winner is audited again.")
            self.winner = _baseline(self._search.evaluator.info.baselines_ms)
        self._crown(self.winner)
        self._store.remember(_SETUP, self._setup)

    async def keep_current(self) -> None:
        """Audit now and then during the search, so that a kill leaves a good file."""
        search = self._search
        interval_s = FIRST_INTERVAL_S
        pause_s = 0.0 if search.best else interval_s
        while search.deadline - anyio.current_time() > pause_s + FIRST_INTERVAL_S / 2:
            with anyio.move_on_after(pause_s):
                await search.changes.until(lambda: search.ended_by)
            if search.ended_by:
                return
            started = anyio.current_time()
            try:
                await self.settle(is_final=False)
            except WorkerFault as fault:
                log.warning("audit_put_off", task=search.task.name, error=str(fault))
            took_s = anyio.current_time() - started
            pause_s = max(interval_s, took_s / MOST_TIME_AUDITING)
            interval_s = min(2 * interval_s, LONGEST_INTERVAL_S)

    async def settle(self, *, is_final: bool) -> None:
        """Audit the finalists, the fastest first, until one lives up to its figure. Usually the first does."""
        passed: set[int] = set()
        failures = 0
        while len(passed) < MOST_PASSES and failures < MOST_FAILURES:
            finalists = self._store.top(len(passed) + 1, distinct=True)
            trial = next((trial for trial in finalists if trial.number not in passed), None)
            if trial is None or self._promise(trial) <= self._bar():
                return
            outcome = self._earlier_audit(trial) or await self._audit(trial, is_final)
            if outcome is None:
                return
            if isinstance(outcome, Failure):
                failures += 1
                continue
            passed.add(trial.number)
            speedup = self._consider(trial, outcome)
            if speedup > max(1.0, DISAPPOINTING * self._promise(trial)):
                return

    def _promise(self, trial: Trial) -> float:
        """Its speed-up over the strongest baseline, as the search timed it."""
        assert trial.measurement is not None
        return min(self._search.info.baselines_ms.values()) / trial.measurement.latency_ms

    def _bar(self) -> float:
        return WORTH_AUDITING if self.winner.trial is None else LEAST_IMPROVEMENT * self.winner.speedup["strongest"]

    def _earlier_audit(self, trial: Trial) -> Measurement | Failure | None:
        audits = self._store.audits()[self._first_audit :]
        return next((audit.outcome for audit in audits if audit.trial == trial.number), None)

    async def _audit(self, trial: Trial, is_final: bool) -> Measurement | Failure | None:
        search = self._search
        assert trial.candidate is not None
        outcome: Measurement | Failure
        try:
            text = operator_file.render(search.task, search.evaluator.info, trial.candidate.source, None)
        except RecursionError:
            outcome = Failure(Reason.TOO_LARGE, "The code nests too deeply to be exported.")
        else:
            outcome = await retrying(lambda: search.evaluator.audit(text), search.task.name, "audit")
        if isinstance(outcome, Failure):
            log.warning("audit_failed", task=search.task.name, trial=trial.number, **vars(outcome))
            if not is_final and outcome.reason in _CROWDED_OUT:
                return None
            search.note(f"Trial {trial.number} failed its audit ({outcome.reason}): {outcome.detail}")
        else:
            figures = {"latency_ms": outcome.latency_ms, "baselines_ms": outcome.baselines_ms}
            log.info("audit", task=search.task.name, trial=trial.number, **figures)
        self._store.add_audit(Audit(trial.number, outcome, search.elapsed_s))
        search.find_best()
        return outcome

    def _consider(self, trial: Trial, audit: Measurement) -> float:
        """Crown it if it is the best yet. Returns its speed-up over the strongest baseline of its own audit."""
        contender = Winner(trial.number, trial.origin, audit.latency_ms, audit.baselines_ms, audit)
        speedup = contender.speedup["strongest"]
        if speedup > self.winner.speedup["strongest"] and math.isfinite(speedup):
            self._crown(contender)
        elif self.winner.trial is None:
            self._crown(_baseline(audit.baselines_ms))
        return speedup

    def _crown(self, winner: Winner) -> None:
        search = self._search
        source = None
        if winner.trial is not None:
            trial = self._store.trial(winner.trial)
            assert trial.candidate is not None
            source = trial.candidate.source
            search.folder.write_code(trial)
        info = replace(search.evaluator.info, baselines_ms=winner.baselines_ms)
        variant = Variant(source=source, origin=winner.origin) if source else Variant(baseline=winner.strongest)
        search.folder.write_exports(make_bundle(search.task, info, [variant], winner.audit), search.task)
        self._store.set_winner(winner)
        self.winner = winner
        log.info("winner", task=search.task.name, trial=winner.trial, origin=winner.origin, speedup=winner.speedup)


def _baseline(baselines_ms: dict[str, float]) -> Winner:
    return Winner(None, "baseline", min(baselines_ms.values()), baselines_ms)

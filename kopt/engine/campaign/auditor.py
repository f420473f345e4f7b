"""Decides what best_operator.py holds: kernels that beat the strongest baseline in an audit, or that baseline."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace
from functools import partial

import anyio

from kopt.engine.campaign import lean, recall
from kopt.engine.campaign.variants import choose_parts
from kopt.engine.log import log
from kopt.engine.retry import retrying
from kopt.engine.search.knobs import space_of
from kopt.engine.search.knobs.original import ORIGINAL
from kopt.engine.state.search import Search
from kopt.errors import WorkerFault
from kopt.export import operator_file
from kopt.export.bundles import make_bundle
from kopt.records import Bundle, Failure, Measurement, Reason, Trial, Variant, digest
from kopt.records.workload import Region
from kopt.store import Audit, Part, Winner

# A trial that the search timed a little behind the strongest baseline may still be ahead of it.
WORTH_AUDITING = 0.97
# Over a range, one that is well behind on the whole may still win a part.
WORTH_AUDITING_OVER_RANGES = 0.5
LEAST_IMPROVEMENT = 1.01
# An audit that gives less than this share of the search's figure makes the runner-up worth auditing too.
DISAPPOINTING = 0.9
MOST_PASSES = 2
MOST_FAILURES = 6
MOST_RIVALS = 200  # the fastest trials, among which variants are sought

FIRST_INTERVAL_S = 60.0
LONGEST_INTERVAL_S = 1800.0
MOST_TIME_AUDITING = 0.1
# Beside a running search, these may be no fault of the finalist.
_CROWDED_OUT = (Reason.OUT_OF_MEMORY, Reason.TIMEOUT)
# These are compiled anew for each shape, so no file could hold them for a range.
_BASELINES_OF_ONE_SHAPE = ("compile", "compile_graph")
_SETUP = "kopt/audited_on"


class Auditor:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._store = search.store
        self._info = info = search.evaluator.info
        device = info.device
        setup = [device.torch_version, device.triton_version, device.backend, device.units]
        setup += [info.computation, operator_file.exporter_digest()]
        earlier = self._store.recall(_SETUP)
        self._is_new_setup = earlier is None or earlier["setup"] != setup
        # What passed under other versions, on other threads or with another guard proves nothing here.
        self._first_audit = len(self._store.audits()) if self._is_new_setup else earlier["first_audit"]
        self._setup = {"setup": setup, "first_audit": self._first_audit}
        self._baselines_bytes: dict[str, int] = {}  # as audits have measured them
        self.winner = self._store.record().winner or self._baseline(info.baselines_ms)
        self._unsaved: Bundle | None = None
        self._earlier_trials = search.counts.total  # whose kernels this run has not compiled

    async def start(self) -> None:
        """Put a usable file in place."""
        if self._is_new_setup:
            if self.winner.trial is not None:
                self._search.note("kopt, its libraries or the threads have changed, so the winner is audited again.")
            self.winner = self._baseline(self._info.baselines_ms)
        await self._crown(self.winner)
        self._store.remember(_SETUP, self._setup)

    async def take_all_baselines(self) -> None:
        """The file that `start` put in place may hold a baseline that is no longer the strongest."""
        self._info = self._search.evaluator.info
        is_stopgap = self.winner.trial is None and self.winner.audit is None
        if is_stopgap and self.winner.baselines_ms.keys() != self._info.baselines_ms.keys():
            await self._crown(self._baseline(self._info.baselines_ms))

    async def keep_current(self) -> None:
        """Audit now and then during the search, so that a kill leaves a good file."""
        search = self._search
        interval_s = FIRST_INTERVAL_S
        pause_s = 0.0 if search.best and self._earlier_trials else interval_s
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
        has_time = is_final and self._search.ended_by != "interrupt"
        former = self.winner
        if has_time and former.audit and not _is_conclusive(former.audit):
            self.winner = self._baseline(former.baselines_ms)  # its files stay until there is something better to say
        await self._audit_finalists(is_final, has_time)
        if has_time:
            await self._prefer_leaner()
        if has_time and self._info.workload.ranges:
            await self._assemble()
        if has_time and self.winner.trial is None and self.winner.audit is None:
            await self._settle_for_baseline()
        if has_time and self.winner.trial is None and self.winner.baseline in self._over_cap():
            self._search.note("Nothing that was tried stays within --max-memory, and nor does the exported baseline.")
        if self._unsaved:
            await recall.remember(self._search, self._unsaved)
            self._unsaved = None

    # One trial alone

    async def _audit_finalists(self, is_final: bool, has_time: bool, *, however_slow: bool = False) -> None:
        """The fastest first, until one lives up to its figure. Usually the first does."""
        passed: set[int] = set()
        new_passes = failures = 0  # earlier passes do not count, or two lucky timings would hide all later trials
        while new_passes < MOST_PASSES and failures < MOST_FAILURES:
            finalists = self._store.top(len(passed) + 1, distinct=True)
            trial = next((trial for trial in finalists if trial.number not in passed), None)
            if trial is None or (self._promise(trial) <= self._bar() and (bool(passed) or not however_slow)):
                return
            if self._is_only_the_original(trial):
                passed.add(trial.number)
                continue
            outcome: Measurement | Failure | None = self._passes().get(trial.number)
            if not isinstance(outcome, Measurement) or (has_time and not _is_conclusive(outcome)):
                outcome = await self._audit_trial(trial, is_final, has_time)
                new_passes += isinstance(outcome, Measurement)
            if outcome is None:
                return
            if isinstance(outcome, Failure):
                failures += 1
                continue
            passed.add(trial.number)
            self._baselines_bytes |= outcome.baselines_bytes
            await self._consider(Winner(trial.number, trial.origin, outcome.latency_ms, outcome.baselines_ms, outcome))
            if outcome.speedup["strongest"] > max(
                self._par(outcome.baselines_ms), DISAPPOINTING * self._promise(trial)
            ):
                return

    def _is_only_the_original(self, trial: Trial) -> bool:
        """An operator's own code could win only by noise. Over ranges, it may yet be the ground for other variants."""
        has_rivals = self._info.workload.ranges and self._search.counts.accepted > 1
        return self._search.task.kind == "operator" and trial.key == f"seed/{ORIGINAL}" and not has_rivals

    async def _prefer_leaner(self) -> None:
        held = self.winner
        if held.trial is None or held.audit is None or held.audit.peak_bytes is None or len(held.parts) > 1:
            return
        if trial := lean.leaner_rival(self._store.trial(held.trial), self._store.top(MOST_RIVALS)):
            audit = self._passes().get(trial.number) or await self._audit_trial(trial, True, True)
            if isinstance(audit, Measurement) and (slowdown := lean.slowdown_allowed(audit, held.audit)):
                rival = Winner(trial.number, trial.origin, audit.latency_ms, audit.baselines_ms, audit)
                if _merit(rival) > max(self._par(audit.baselines_ms), _merit(held) / slowdown):
                    await self._crown(rival)

    def _promise(self, trial: Trial) -> float:
        """Its speed-up over the strongest baseline, as the search timed it."""
        assert trial.measurement is not None
        return min(self._search.info.baselines_ms.values()) / trial.measurement.latency_ms

    def _bar(self) -> float:
        if self.winner.trial is not None:
            return LEAST_IMPROVEMENT * _merit(self.winner)
        if self._search.task.max_memory is not None and not self._baselines_bytes:
            return 0.0  # its audit will show which baselines keep to the cap
        share = WORTH_AUDITING_OVER_RANGES if self._info.workload.ranges else WORTH_AUDITING
        return share * self._par(self._info.baselines_ms)

    def _par(self, baselines_ms: dict[str, float]) -> float:
        """The speed-up that kernels must pass: that of the best baseline that a file may hold."""
        task, held = self._search.task, self._baseline(baselines_ms)
        if held.baseline in self._over_cap():
            return 0.0
        return min(baselines_ms.values()) / held.latency_ms if task.backward or task.max_memory else 1.0

    def _over_cap(self) -> set[str]:
        return lean.over_cap(self._search.task.max_memory, self._baselines_bytes)

    def _passes(self) -> dict[int, Measurement]:
        """The trials whose latest audit passed."""
        latest = {audit.trial: audit.outcome for audit in self._store.audits()[self._first_audit :]}
        return {number: outcome for number, outcome in latest.items() if isinstance(outcome, Measurement)}

    async def _audit_trial(self, trial: Trial, is_final: bool, has_time: bool) -> Measurement | Failure | None:
        search = self._search
        outcome = await self._audit((Part(trial=trial.number),), final=has_time)
        if isinstance(outcome, Failure):
            if not is_final and outcome.reason in _CROWDED_OUT:
                return None
            search.note(f"Trial {trial.number} failed its audit ({outcome.reason}): {outcome.detail}")
        self._store.add_audit(Audit(trial.number, outcome, search.elapsed_s))
        search.find_best()
        return outcome

    # Several variants, over ranges

    async def _assemble(self) -> None:
        """Give parts of the ranges to trials that are faster there, and to the baseline where all of them lose."""
        passes = self._passes()
        if not passes:
            return
        number = max(passes, key=lambda number: (not passes[number].provisional, passes[number].speedup["strongest"]))
        lead, alone = self._store.trial(number), (Part(trial=number),)
        rivals = [*self._store.top(MOST_RIVALS), *self._store.top(MOST_FAILURES, distinct=True)]
        plans = dict.fromkeys([choose_parts(self._info.workload, lead, rivals), alone])
        name = f"kopt/assembled/{digest(repr([list(plans), self._setup, passes[number].latency_ms]))}"
        if self._store.recall(name) and (self.winner.audit or self.winner.trial):
            return

        async def consider(parts: tuple[Part, ...], audit: Measurement | None) -> bool:
            if audit is None:
                return False
            return await self._consider(Winner(number, lead.origin, audit.latency_ms, audit.baselines_ms, audit, parts))

        for parts in plans:
            audit = passes[number] if parts == alone else await self._audit_parts(parts)
            if audit is None:
                continue
            won = await consider(parts, audit)
            if audit.losing and any(point.speedup["strongest"] > 1 for point in audit.points):
                ceding = (*(Part(region.bounds, baseline=region.baseline) for region in audit.losing), *parts)
                won |= await consider(ceding, await self._audit_parts(ceding))
            if won:
                break
        self._store.remember(name, True)

    async def _audit_parts(self, parts: tuple[Part, ...]) -> Measurement | None:
        outcome = await self._audit(parts, final=True)
        if isinstance(outcome, Measurement):
            return outcome
        self._search.note(f"A file of several variants failed its audit ({outcome.reason}): {outcome.detail}")
        return None

    # No kernel

    def _baseline(self, baselines_ms: dict[str, float]) -> Winner:
        unfit: tuple[str, ...] = _BASELINES_OF_ONE_SHAPE if self._info.workload.ranges else ()
        if self._search.task.backward:  # a graph holds a whole step, which no module can stand for
            unfit += tuple(name for name in baselines_ms if name.endswith("graph"))
        over_cap = self._over_cap()
        name = min(baselines_ms, key=lambda name: (name in unfit, name in over_cap, baselines_ms[name]))
        return Winner(None, "baseline", baselines_ms[name], baselines_ms, parts=(Part(baseline=name),))

    async def _settle_for_baseline(self) -> None:
        """Its audit may show that the first timing flattered it. Then another is stronger, and a trial may yet win."""
        favourite = self.winner.baseline or ""
        await self._audit_baseline()
        times = self.winner.baselines_ms
        if (stronger := self._baseline(times)).latency_ms < DISAPPOINTING * times.get(favourite, 0.0):
            self.winner = stronger
            await self._audit_finalists(True, True, however_slow=True)
            if self.winner.trial is None:
                await self._audit_baseline()

    async def _audit_baseline(self) -> None:
        """The file has costs of its own, which may leave it behind the original as it stands."""
        reference = "original" if "original" in self.winner.baselines_ms else "eager"
        for name in dict.fromkeys([self.winner.baseline, reference]):
            parts = (Part(baseline=name),)
            outcome = await self._audit(parts, final=True)
            if isinstance(outcome, Failure):
                self._search.note(
                    f"The file of the {name} baseline failed its audit ({outcome.reason}): {outcome.detail}"
                )
                continue
            self._baselines_bytes |= outcome.baselines_bytes
            is_over, is_reference_over = (each in self._over_cap() for each in (name, reference))
            is_better = outcome.speedup[reference] > 1 if is_over == is_reference_over else is_reference_over
            if name == reference or is_better:
                await self._crown(Winner(None, "baseline", outcome.latency_ms, outcome.baselines_ms, outcome, parts))
                return
        times = self.winner.baselines_ms
        await self._crown(Winner(None, "baseline", times[reference], times, parts=(Part(baseline=reference),)))

    # Files

    async def _audit(self, parts: tuple[Part, ...], *, final: bool) -> Measurement | Failure:
        """Judge the very file that would be exported."""
        search = self._search
        try:
            text = await asyncio.to_thread(operator_file.best_operator, await self._bundle(parts, None), search.task)
        except RecursionError:
            return Failure(Reason.TOO_LARGE, "The code nests too deeply to be exported.")
        for number in {part.trial for part in parts if part.trial and part.trial <= self._earlier_trials}:
            if candidate := self._store.trial(number).candidate:
                await retrying(partial(search.evaluator.compile, candidate), search.task.name, "compile")
        ceded = tuple(Region(part.bounds, part.baseline) for part in parts[:-1] if part.baseline)
        is_baseline = parts[-1].trial is None
        outcome = await retrying(
            lambda: search.evaluator.audit(text, ceded=ceded, is_baseline=is_baseline, final=final),
            search.task.name,
            "audit",
        )
        subject = {"task": search.task.name, "trial": parts[-1].trial, "variants": len(parts)}
        if isinstance(outcome, Failure):
            log.warning("audit_failed", **subject, **vars(outcome))
        else:
            log.info("audit", **subject, latency_ms=outcome.latency_ms, baselines_ms=outcome.baselines_ms)
        return outcome

    async def _consider(self, contender: Winner) -> bool:
        """Crown it if it is the best yet, by the baselines of its own audit."""
        assert contender.audit is not None
        speedup, held = contender.speedup["strongest"], self.winner
        if held.trial is None:
            is_better = True
        elif held.audit and held.audit.losing and contender.audit.ceded:
            is_better = _merit(contender) > WORTH_AUDITING * _merit(held)  # its gain may lie between the points
        else:
            is_better = _merit(contender) > _merit(held) * (LEAST_IMPROVEMENT if len(contender.parts) > 1 else 1)
        if is_better and self._par(contender.baselines_ms) < speedup < math.inf:
            await self._crown(contender)
        elif held.trial is None and held.audit is None:
            await self._crown(self._baseline(contender.baselines_ms))
        return self.winner is contender

    async def _bundle(self, parts: tuple[Part, ...], audit: Measurement | None) -> Bundle:
        passes = self._passes()
        variants = []
        for part in parts:
            variant = Variant(part.bounds, baseline=part.baseline)
            if part.trial is not None:
                trial = self._store.trial(part.trial)
                assert trial.candidate is not None
                source, space = trial.candidate.source, space_of(trial.candidate.source)
                values = zip(space.knobs, space.read(source) or (), strict=False)
                knobs = {knob.id: value for knob, value in values if value is not None}
                llm, own = recall.author_of(trial, self._store), passes.get(trial.number)
                variant = replace(variant, source=source, origin=trial.origin, llm=llm, knobs=knobs, audit=own)
            variants.append(variant)
        return await asyncio.to_thread(make_bundle, self._search.task, self._info, variants, audit)

    async def _crown(self, winner: Winner) -> None:
        search = self._search
        for part in winner.plan:
            if part.trial is not None:
                search.folder.write_code(self._store.trial(part.trial))
        bundle = await self._bundle(winner.plan, winner.audit)
        with anyio.CancelScope(shield=True):  # the files and the store must agree
            await asyncio.to_thread(search.folder.write_exports, bundle, search.task)
        self._store.set_winner(winner)
        self.winner, self._unsaved = winner, bundle
        log.info("winner", task=search.task.name, trial=winner.trial, origin=winner.origin, speedup=winner.speedup)


def _is_conclusive(audit: Measurement) -> bool:
    return not (audit.disturbed or audit.provisional)


def _merit(winner: Winner) -> float:
    """Of a disturbed timing, only the low end counts against another winner."""
    if winner.audit and winner.audit.disturbed and winner.audit.interval:
        return winner.audit.interval[0]
    return winner.speedup["strongest"]

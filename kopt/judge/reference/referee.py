"""The process that holds a task's answers and baselines, and judges candidates that run elsewhere."""

from __future__ import annotations

import gc
import re
from dataclasses import replace

import torch

from kopt.hw.worker.channel import Lease
from kopt.hw.worker.messages import (
    CallShape,
    Footprint,
    Judge,
    Prepare,
    Prepared,
    RunnerAddress,
    Spawn,
    TimeBaselines,
    TryShape,
    Verdict,
)
from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.reference import compare, shapes, survey, timing
from kopt.judge.reference.baselines import Baselines
from kopt.judge.reference.cases import CaseGenerator
from kopt.judge.reference.judge import TaskState, judge
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.task import setup
from kopt.judge.task.compiling import report_compiles
from kopt.judge.task.copies import copy_module
from kopt.judge.task.dropout import FunctionalDropout
from kopt.judge.task.loading import Rejection
from kopt.judge.task.shared_buffer import SharedBuffer
from kopt.judge.task.stopwatch import Stopwatch
from kopt.judge.task.values import size_of, spec_of, synchronize
from kopt.records import Reason, Task, TaskInfo

_FREE_MEMORY_ABOVE = 2**26
_LOOSE_TOLERANCE = 0.05
# After these the runner is as sound as before, and may serve another variant.
_HARMLESS = (Reason.COMPILE_ERROR, Reason.UNSUPPORTED, Reason.WRONG_SHAPE, Reason.WRONG_VALUES)


class Referee:
    def __init__(self, spawn: Spawn, task: Task, lease: Lease) -> None:
        self._spawn = spawn
        self._task = task
        self._lease = lease
        self._runners: dict[RunnerAddress, RemoteRunner] = {}
        self._strongest = ""

    def survey(self) -> Footprint:
        return survey.footprint(self._task)

    def prepare(self, job: Prepare) -> Prepared:
        loaded = setup.load_on_device(self._spawn)
        device = loaded.device
        setup.load_libraries(device, ("conv", "matmul") if self._task.kind == "module" else ())
        if self._task.kind == "operator":
            self._give_way_while_compiling()
        self._lease.change("shared")
        oracle = Oracle(loaded)
        if self._task.kind == "operator":
            self._allow_what_the_original_uses(oracle)
        generator = CaseGenerator(oracle, vary_inputs=job.vary_inputs)
        cases = generator.check_task()
        baselines = Baselines(oracle, self._lease, cases.timed)
        stopwatch = Stopwatch(device, self._spawn.timing_cores)
        state = self._state = TaskState(
            oracle, generator, cases, baselines, stopwatch, self._lease, self._spawn.device.units
        )
        info, call = self._describe(state)
        self._buffer = SharedBuffer.create(device, 2 * info.bytes_moved + 64 * len(info.state))
        self._prepared = Prepared(info, call)
        self._tidy()
        return self._prepared

    def time_baselines(self, job: TimeBaselines) -> Prepared:
        state, info = self._state, self._prepared.info
        device, baselines = state.oracle.loaded.device, state.baselines
        self._lease.change("shared")
        if job.only_reference:
            times = state.time_baselines([baselines.reference], timing.SEARCH[device.type])
        else:
            times = state.time_baselines(baselines.names(), timing.FIRST_LOOK[device.type])
        half = "16" in self._task.precision or any("float16" in str(spec.dtype) for spec in info.inputs)
        with state.alone():
            flops, bandwidth = survey.ceilings(device, info.tolerance, half)
        warnings = (*info.warnings, *baselines.warnings)
        info = replace(info, baselines_ms=times, peak_flops=flops, peak_bandwidth=bandwidth, warnings=warnings)
        self._strongest, state.known_ms = info.strongest, times
        self._tidy()
        gc.freeze()  # what the compiler left behind would make every later collection slow
        return Prepared(info, self._prepared.call)

    def try_shape(self, job: TryShape) -> Verdict:
        try:
            runner = self._runner(job.runner)
            self._lease.change("shared")
            runner.allow(60)
            if case := shapes.case_at(self._state.oracle, runner, self._state.cases.scaled, job.number):
                self._state.other_shapes.append(case)
        except Rejection as rejection:
            return Verdict(rejection.failure)
        return Verdict()

    def judge(self, job: Judge) -> Verdict:
        runner = self._runner(job.runner)
        runner.allow(job.timeout_s)
        self._lease.change("shared")
        try:
            verdict = Verdict(measurement=judge(self._state, runner, job), reusable=not job.audit)
        except Rejection as rejection:
            verdict = Verdict(rejection.failure, reusable=rejection.failure.reason in _HARMLESS and not job.audit)
            if rejection.failure.reason == Reason.TIMEOUT:
                return verdict  # its kernel may still be running: the device stays held until the runner is killed
        synchronize(self._state.oracle.loaded.device)
        self._lease.change("none")
        if verdict.reusable:
            try:
                runner.ask("forget", self._needs_room)
            except Rejection:
                verdict = Verdict(verdict.failure, verdict.measurement)
        self._tidy()
        return verdict

    def _runner(self, address: RunnerAddress) -> RemoteRunner:
        self._runners = {known: runner for known, runner in self._runners.items() if runner.is_alive}
        if address not in self._runners:
            self._runners[address] = RemoteRunner(address, self._buffer, self._lease)
        return self._runners[address]

    @property
    def _needs_room(self) -> bool:
        return self._bytes_moved > _FREE_MEMORY_ABOVE or torch.cuda.memory_reserved() > 16 * _FREE_MEMORY_ABOVE

    def _tidy(self) -> None:
        """Give back what only the last job needed: other tasks are admitted on the strength of that."""
        if self._needs_room:
            self._state.baselines.drop_graphs(keep=self._strongest)
            gc.collect()
            torch.cuda.empty_cache()

    def _give_way_while_compiling(self) -> None:
        holds = []

        def notify(compiling: bool) -> None:
            if compiling:
                holds.append(self._lease.held)
            self._lease.change("none" if compiling else holds.pop())

        report_compiles(notify)

    def _allow_what_the_original_uses(self, oracle: Oracle) -> None:
        """An original that rounds to TF32 or to half precision on the way allows its candidates the same."""
        with Watcher().watching(Watch(set(), clock=True)) as watch, oracle.loaded.blamed("fails on its own inputs"):
            oracle.run(oracle.loaded.draw(0), {})
        code = "\n".join(str(kernel.asm.get("ttir", "")) for kernel in watch.compiled())
        uses = {
            "tf32": oracle.loaded.device.type == "cuda" and re.search(r"inputPrecision = tf32 : tensor<\w+xf32>", code),
            "fp16": re.search(r"arith\.truncf .* to \S*\bf16|arith\.truncf .*xf16>", code),
            "bf16": re.search(r"arith\.truncf .* to \S*bf16", code),
        }
        floors = [floor for name, floor in compare.LOOSENED_FLOORS.items() if uses.get(name)]
        oracle.floors = replace(oracle.floors, least=max([oracle.floors.least, *floors]))

    def _describe(self, state: TaskState) -> tuple[TaskInfo, CallShape]:
        oracle, case = state.oracle, state.cases.timed
        inputs = case.inputs()
        args, kwargs = inputs.copy().arguments()
        model = copy_module(oracle.model)
        ops, flops = survey.count_operations(lambda: model(*args, **kwargs))
        results = case.results()
        self._bytes_moved = size_of([*inputs.tensors, *oracle.weights.values()])
        self._bytes_moved += sum(
            len(result.answer) * getattr(torch, str(result.spec.dtype)).itemsize for result in results
        )

        dropout = (
            "functional" if FunctionalDropout.was_active else "modules" if oracle.loaded.has_dropout_modules else "none"
        )
        warnings = list(oracle.warnings)
        if dropout != "none":
            warnings.append("Dropout is turned off on both sides, as it is random. For inference, pass --mode eval.")
        elif "batch_norm" in ops and state.mode == "train" and self._task.mode is None:
            warnings.append(
                "Batch norm runs in training mode, as the constructor leaves it. For inference, pass --mode eval."
            )
        if (tolerance := max(result.tolerance for result in results)) > _LOOSE_TOLERANCE:
            warnings.append(f"The reference is so inexact that a candidate may be off by {tolerance:.0%}.")
        if not state.generator.vary_inputs:
            warnings.append("The reference crashes on signed or rescaled inputs, so only its own kind is checked.")
        info = TaskInfo(
            survey.describe(self._spawn.device),
            baselines_ms={},
            inputs=inputs.specs(),
            outputs=case.structure,
            state=tuple(spec_of(name, tensor) for name, tensor in oracle.weights.items()),
            mode=state.mode,
            dropout=dropout,  # type: ignore[arg-type]
            ops=ops,
            tolerance=tolerance,
            reference_error=max(result.own_error for result in results),
            flops=flops,
            bytes_moved=self._bytes_moved,
            warnings=tuple(warnings),
            workload=oracle.loaded.workload,
        )
        return info, CallShape(inputs.frame, tuple(spec_of("", tensor) for tensor in inputs.tensors))

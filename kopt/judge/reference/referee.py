"""The process that holds a task's answers and baselines, and judges candidates that run elsewhere."""

from __future__ import annotations

import ctypes
import gc
from dataclasses import replace

import torch

from kopt.hw.worker.channel import Channel, Lease
from kopt.hw.worker.messages import (
    CallShape,
    CompileBaselines,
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
from kopt.judge.candidate import commands
from kopt.judge.reference import figures, operations, operators, shapes, survey, timing
from kopt.judge.reference.baselines import Baselines, family_of, with_options
from kopt.judge.reference.cases import CaseGenerator, secret
from kopt.judge.reference.compilers import compiled, compiling
from kopt.judge.reference.conditions import with_conditions
from kopt.judge.reference.extras import Extras
from kopt.judge.reference.footprint import footprint
from kopt.judge.reference.inner_points import WIDE_TOLERANCE, tolerance_of
from kopt.judge.reference.judge import judge
from kopt.judge.reference.measuring import TaskState
from kopt.judge.reference.operator_oracle import OperatorOracle
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.reference.risks import Risks
from kopt.judge.reference.training import with_training_conditions
from kopt.judge.task import autotuning, setup
from kopt.judge.task.compiling import give_way_while_compiling
from kopt.judge.task.dropout import FunctionalDropout
from kopt.judge.task.loading import Rejection
from kopt.judge.task.reserve import reserve
from kopt.judge.task.shared_buffer import SharedBuffer
from kopt.judge.task.step import forward_only, is_gradient
from kopt.judge.task.stopwatch import Stopwatch
from kopt.judge.task.values import Inputs, size_of, spec_of, synchronize
from kopt.records import Reason, Task, TaskInfo

_LIBC = ctypes.CDLL(None)
_FREE_MEMORY_ABOVE = 2**26
_SPARE_SHARE = 0.015
_TRY_SHAPE_LIMIT_S = 20.0
# After these the runner is as sound as before, and may serve another variant.
_HARMLESS = (Reason.COMPILE_ERROR, Reason.UNSUPPORTED, Reason.WRONG_SHAPE, Reason.WRONG_VALUES)


class Referee:
    def __init__(self, spawn: Spawn, task: Task, engine: Channel, lease: Lease) -> None:
        self._engine = engine
        self._spawn = spawn
        self._task = task
        self._lease = lease
        self._runners: dict[RunnerAddress, RemoteRunner] = {}
        self._strongest = ""

    def survey(self, guesses: bool) -> Footprint:
        return footprint(self._task, self._spawn.device.memory_bytes, guesses)

    def prepare(self, job: Prepare) -> Prepared:
        loaded = setup.load_on_device(self._spawn)
        device = loaded.device
        setup.load_libraries(device, ("matmul",))
        reserve(device, job.reserve)
        if self._task.kind == "operator":
            give_way_while_compiling(self._lease)
        self._lease.change("shared")
        loaded.examples.spares_memory = False
        is_operator = self._task.kind == "operator"
        oracle = OperatorOracle(loaded) if is_operator else Oracle(loaded, self._spawn.device.memory_bytes)
        oracle.before_each_run = lambda: self._lease.offer(lambda: synchronize(device))
        if is_operator:
            autotuning.before_each_benchmark(oracle.before_each_run)
        generator = CaseGenerator(oracle, Risks(self._engine.send, job.left_out))
        launches = operators.first_launches(generator) if is_operator else ()
        cases = generator.check_task()
        extras, baselines = Extras(generator, cases), Baselines(generator, self._lease)
        self._is_attention_chosen, baselines.attention = job.attention is not None, job.attention or {}
        stopwatch = Stopwatch(device, self._spawn.timing_cores)
        state = self._state = TaskState(
            oracle, generator, cases, extras, baselines, stopwatch, self._lease, self._spawn.device.units
        )
        info, self._is_successor = self._describe(state), job.is_successor
        if not job.is_successor:
            info = with_conditions(info, oracle.instance(oracle.weights), cases.timed, state.on_host)
            info = with_training_conditions(info, oracle, cases.timed)
        elif job.reserve:
            extras.varied(cases, audit=False)  # now, while the first referee judges the trials
        self._buffer = SharedBuffer.create(device, 2 * info.bytes_moved + 64 * len(info.state))
        self._operator_sizes = extras.secret_sizes() if self._task.kind == "operator" else []
        tries = (shapes.COUNT + len(self._operator_sizes)) * (self._task.kind == "operator")
        if is_operator:
            extras.other_shapes += operators.other_calls(generator)
            info = operators.described(info, self._task, launches)
        points = sorted(cases.points, key=lambda case: case is not cases.timed)
        self._prepared = Prepared(info, tuple(_call_shape(case.inputs()) for case in points), shapes_to_try=tries)
        self._tidy()
        return self._prepared

    def time_baselines(self, job: TimeBaselines) -> Prepared:
        state, info = self._state, self._prepared.info
        device, baselines = state.oracle.loaded.device, state.baselines
        baselines.is_stopgap = job.which == "uncompiled"
        self._lease.change("shared")
        if job.attention is not None:
            baselines.attention = job.attention
        elif baselines.has_attention and not self._is_attention_chosen:
            state.choose_attention()
        effort = (timing.SEARCH if job.which == "reference" else timing.FIRST_LOOK)[device.type]
        for case in state.cases.points:
            names = [name for name in baselines.names() if job.which == "all" or family_of(name) == baselines.reference]
            names = [baselines.reference] if job.which == "reference" else names
            timings = state.time_baselines(names, case, effort.shared_by(len(state.cases.points)))
            state.known_ms[repr(case.sizes)] = figures.medians(timings)
        if not self._is_successor:
            info = self._with_limits(info, times_operations=job.which != "reference" and self._task.kind != "operator")
        info = replace(
            info,
            baselines_ms=figures.means(info.workload, list(state.known_ms.values())),
            warnings=(*info.warnings, *dict.fromkeys(baselines.warnings)),
            cudnn_benchmark=baselines.cudnn_benchmark,
            attention=baselines.attention,
        )
        self._strongest = info.strongest
        self._tidy()
        gc.freeze()  # what the compiler left behind would make every later collection slow
        return Prepared(info, self._prepared.calls)

    def _with_limits(self, info: TaskInfo, *, times_operations: bool) -> TaskInfo:
        """What the device can do, and where the reference's time goes."""
        half = "16" in self._task.precision or any("float16" in str(spec.dtype) for spec in (*info.inputs, *info.state))
        device = self._state.oracle.loaded.device
        measure_ceilings = survey.ceilings(device, info.tolerance, half)
        with self._state.alone():
            flops, bandwidth = measure_ceilings()
            op_times = self._time_operations() if times_operations else ()
        del measure_ceilings
        if self._task.kind == "operator":
            torch.cuda.empty_cache()  # measuring those took more memory than most operators ever need
        return replace(info, peak_flops=flops, peak_bandwidth=bandwidth, op_times=op_times)

    def _time_operations(self) -> tuple[tuple[str, int, float], ...]:
        state, oracle = self._state, self._state.oracle
        model, (args, kwargs) = oracle.instance(oracle.weights), state.cases.timed.inputs().copy().arguments()
        return operations.time_operations(lambda: oracle.as_judged(model)(*args, **kwargs), oracle.loaded.device)

    def compile_baselines(self, job: CompileBaselines) -> Verdict:
        """In a process that does nothing else."""
        loaded = setup.load_on_device(self._spawn)
        self._lease.change("shared")
        oracle, points = Oracle(loaded), loaded.workload.points
        for family in job.families:
            call = compiled(
                oracle.as_allowed(oracle.model, loaded.draw(0)), family, has_ranges=bool(loaded.workload.ranges)
            )
            for point in points:
                args, kwargs = oracle.draw(0, point.sizes).copy().arguments()
                run = with_options(
                    oracle.as_judged(oracle.model, call),
                    cudnn_benchmark=job.cudnn_benchmark,
                    attention=job.attention.get(family),
                )
                with compiling(self._lease, "shared"):
                    run(*args, **kwargs)
                    synchronize(loaded.device)
        return Verdict()

    def try_shape(self, job: TryShape) -> Verdict:
        state, usual = self._state, self._state.cases.scaled
        sizes = self._operator_sizes[job.number - shapes.COUNT] if job.number >= shapes.COUNT else None
        try:
            runner = self._runner(job.runner)
            self._lease.change("shared")
            runner.allow(_TRY_SHAPE_LIMIT_S)
            inputs = state.oracle.draw(secret(), sizes) if sizes else shapes.resized(usual.inputs(), job.number)
            if case := shapes.case_at(state.oracle, runner, usual, inputs):
                case.sizes = sizes
                (state.extras.operator_sizes if sizes else state.extras.other_shapes).append(case)
        except Rejection as rejection:
            return Verdict(rejection.failure)
        return Verdict(reusable=case is not None)

    def judge(self, job: Judge) -> Verdict:
        runner = self._runner(job.runner)
        runner.allow(job.timeout_s)
        self._lease.change("shared")
        try:
            measurement, warnings = judge(self._state, runner, job), tuple(self._state.baselines.warnings)
            verdict = Verdict(
                measurement=measurement, reusable=not job.audit, warnings=warnings, spent_s=runner.spent_s
            )
        except Rejection as rejection:
            verdict = Verdict(rejection.failure, reusable=rejection.failure.reason in _HARMLESS and not job.audit)
            if rejection.failure.reason == Reason.TIMEOUT:
                return verdict  # its kernel may still be running: the device stays held until the runner is killed
        synchronize(self._state.oracle.loaded.device)
        self._lease.change("none")
        if verdict.reusable:
            try:
                runner.ask(commands.Forget(self._needs_room))
            except Rejection:
                verdict = Verdict(verdict.failure, verdict.measurement)
        if job.audit or not self._keeps_little:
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

    @property
    def _keeps_little(self) -> bool:
        """Then the next trial's allocations would cost more than the room is worth."""
        spare = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return self._state.kind == "cuda" and spare < _SPARE_SHARE * self._spawn.device.memory_bytes

    def _tidy(self) -> None:
        """Give back what only the last job needed: other tasks are admitted on the strength of that."""
        if self._needs_room:
            self._state.baselines.drop_graphs(keep=self._strongest)
            gc.collect()
            torch.cuda.empty_cache()
            # Workers keep freed host memory, for steady timings, but not whole sets of weights.
            if self._state.oracle.weights.size > _FREE_MEMORY_ABOVE and hasattr(_LIBC, "malloc_trim"):
                _LIBC.malloc_trim(0)

    def _describe(self, state: TaskState) -> TaskInfo:
        oracle, case, ops = state.oracle, state.cases.timed, state.generator.ops
        inputs = case.inputs()
        results = case.results()
        self._bytes_moved = size_of(inputs.tensors) + oracle.weights.size
        self._bytes_moved += sum(
            len(result.answer) * getattr(torch, str(result.spec.dtype)).itemsize for result in results
        )

        dropout = (
            "functional" if FunctionalDropout.was_active else "modules" if oracle.loaded.has_dropout_modules else "none"
        )
        warnings = list(oracle.warnings)
        if dropout != "none" and self._task.backward:
            warnings.append("Dropout is turned off on both sides for the timings, and checked by itself in the audit.")
        elif dropout != "none":
            warnings.append("Dropout is turned off on both sides, as it is random. For inference, pass --mode eval.")
        elif "batch_norm" in ops and state.mode == "train" and self._task.mode is None and not self._task.backward:
            warnings.append(
                "Batch norm runs in training mode, as the constructor leaves it. For inference, pass --mode eval."
            )
        if (tolerance := tolerance_of(case)) > WIDE_TOLERANCE:
            warnings.append(
                f"The reference is so inexact that a candidate's final result may be off by {tolerance:.0%}."
            )
        if left_out := sorted(state.generator.risks.left_out):
            warnings.append(
                f"The reference crashes or does not finish with {', '.join(left_out)}, so that is left out."
            )
        return TaskInfo(
            survey.describe(self._spawn.device),
            baselines_ms={},
            inputs=forward_only(inputs).specs(),
            outputs=tuple(spec for spec in case.structure if not is_gradient(spec.path)),
            state=tuple(spec_of(name, tensor) for name, tensor in oracle.weights.own.items()),
            mode=state.mode,
            dropout=dropout,  # type: ignore[arg-type]
            ops=ops,
            tolerance=tolerance,
            reference_error=max(result.own_error for result in case.telling()),
            flops=state.generator.flops,
            bytes_moved=self._bytes_moved,
            warnings=tuple(warnings),
            workload=oracle.loaded.workload,
        )


def _call_shape(inputs: Inputs) -> CallShape:
    return CallShape(inputs.frame, tuple(spec_of("", tensor) for tensor in inputs.tensors))

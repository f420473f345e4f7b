"""The fork server's program, and what each forked worker does, by its role."""

from __future__ import annotations

import importlib
import os
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NoReturn

import torch
from triton.runtime.cache import triton_key

from kopt.errors import InputError, UnfitTask
from kopt.hw.worker import messages
from kopt.hw.worker.channel import Channel, Lease
from kopt.hw.worker.fork_server import ForkServer
from kopt.hw.worker.messages import Message, Preload, Refused, Spawn, Surveyed, Verdict
from kopt.judge import doctor
from kopt.judge.candidate.dry_run import Compiler
from kopt.judge.candidate.runner import Runner
from kopt.judge.candidate.sweeper import Sweeper
from kopt.judge.recording.job import record_calls
from kopt.judge.reference.referee import Referee
from kopt.judge.task import loading, preloading, setup
from kopt.judge.task.values import synchronize
from kopt.synth.briefing import brief
from kopt.synth.planner import PLANS, Planner
from kopt.synth.training.planner import TrainingPlanner

_EVERY_WORKER_NEEDS = (
    "torch._dynamo",
    "torch._subclasses.fake_tensor",
    "torch._inductor.compile_fx",
    "triton.experimental.gluon.nvidia.hopper",  # Triton imports it at the first launch
    "triton.language.extra.libdevice",
    "kopt.runtime",
)


def main(listener_descriptor: int, folder: str) -> None:
    for module in _EVERY_WORKER_NEEDS:
        importlib.import_module(module)
    triton_key()  # a hash of Triton's own library, which takes about half a second
    ForkServer(play, _preload, os.getppid()).serve(listener_descriptor, folder)


def _preload(spawn: Spawn, job: Preload) -> Verdict:
    culprit = preloading.preload(spawn, job)
    return Verdict(reusable=culprit is None, note=culprit or "")


def play(spawn: Spawn, engine: Channel) -> None:
    containment = setup.become(spawn)
    match spawn.role:
        case "referee":
            _referee(spawn, engine)
        case "runner" | "baseline_runner":
            _runner(spawn, engine)
        case "compiler" | "baseline_compiler":
            compiler = Compiler(spawn, engine)
            while True:
                engine.send(compiler.compile(engine.receive(messages.Compile)))
        case "sweeper":
            engine.send(_answer(lambda: _sweeper(spawn, engine)))
        case "seeder":
            job = engine.receive(messages.MakeSeeds | messages.Describe)
            engine.send(_answer(lambda: (_seed if isinstance(job, messages.MakeSeeds) else _brief)(spawn, job, engine)))
        case "doctor":
            engine.send(_answer(lambda: doctor.diagnose(spawn, containment)))


def _answer(work: Callable[[], Message]) -> Message:
    try:
        return work()
    except UnfitTask as error:
        return Refused("unfit", error.detail, error.reason)
    except InputError as error:
        return Refused("input", str(error))
    except Exception as error:
        if loading.is_out_of_memory(error):
            return Refused("memory", str(error)[:400])
        if loading.is_device_fault(error) or isinstance(error, OSError | EOFError):
            return Refused("device", loading.explain(error, loading.TASK_MODULE)[:500])
        return Refused("bug", traceback.format_exc())


def _referee(spawn: Spawn, engine: Channel) -> None:
    assert spawn.task is not None
    lease = Lease(engine, spawn.timing_cores)
    referee = Referee(spawn, spawn.task, engine, lease)
    plans = PLANS if spawn.task.kind == "module" else ()
    inherited = set(sys.modules), dict(os.environ)

    def work() -> Message:
        match job:
            case messages.Record():
                return record_calls(spawn, job, engine, lease)
            case messages.Prepare():
                return referee.prepare(job)
            case messages.TimeBaselines():
                return referee.time_baselines(job)
            case messages.CompileBaselines():
                return referee.compile_baselines(job)
            case messages.TryShape():
                return referee.try_shape(job)
            case messages.Judge():
                return referee.judge(job)
        return Surveyed(referee.survey(job.guesses), preloading.loaded_since(*inherited), plans)

    while True:
        job = engine.receive(messages.Job)
        answer = _answer(work)
        if isinstance(answer, Refused) and answer.kind == "memory":
            torch.cuda.empty_cache()
        engine.send(answer)
        lease.forget()


def _runner(spawn: Spawn, engine: Channel) -> None:
    listener = socket.socket(socket.AF_UNIX)
    runners = []

    def get_ready() -> Message:
        loaded = setup.load_on_device(spawn)
        setup.load_libraries(loaded.device, spawn.ops)
        runners.append(Runner(loaded, spawn.timing_cores, spawn.reserve))
        listener.bind(str(Path(spawn.scratch, "socket")))
        listener.listen(1)
        return Verdict()

    engine.send(_answer(get_ready))
    engine.socket.close()  # candidate code must have no line to the engine
    if runners:
        with listener:
            connection, _ = listener.accept()
        runners[0].serve(connection)


def _sweeper(spawn: Spawn, engine: Channel) -> NoReturn:
    loaded = setup.load_on_device(spawn)
    setup.load_libraries(loaded.device, spawn.ops)
    sweeper = Sweeper(loaded, spawn.timing_cores, engine, spawn.reserve)
    while True:
        engine.send(sweeper.sweep(engine.receive(messages.Sweep)))


def _brief(spawn: Spawn, job: messages.Describe, engine: Channel) -> Message:
    return messages.Described(brief(setup.load_on_device(spawn), job, Lease(engine)))


def _seed(spawn: Spawn, job: messages.MakeSeeds, engine: Channel) -> Message:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # its context is quicker to make, and it times nothing
    loaded = setup.load_on_device(spawn)
    lease = Lease(engine)

    def shared_turn() -> AbstractContextManager[None]:
        synchronize(loaded.device)
        return lease.holding("shared")

    planner = TrainingPlanner if loaded.task.backward else Planner
    for seed in planner(loaded, job.plan, shared_turn).seeds():
        torch.cuda.empty_cache()
        engine.send(messages.Seeded(seed))
    return Verdict()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

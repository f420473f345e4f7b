"""Fills a store with a scripted campaign, so that reports can be tested without workers."""

import random

from kopt.config.settings import Settings
from kopt.records import Candidate, Failure, KernelUse, Measurement, Reason, Reply, Task, TaskInfo, Trial, Usage
from kopt.store import Loads, StageLoad, StageRecord, Winner
from kopt.store.writer import TaskIdentity, open_store
from tests.front.exports import CPU, MATRIX

MARKUP = "<script>document.title='run'</script><img src=x>\x1b[2J[red]$\\frac$"
BASELINES = {"eager": 8.0, "compile": 4.0}


def source(number):
    return f"import triton\n\n# {MARKUP}\nKNOBS = {{'BLOCK': {number}}}\n\n\ndef launch(x):\n    return x\n"


def add_task(store, name, latency_ms, trials=60):
    """With `latency_ms` None, the baseline wins. Every fifth trial fails, and each gain builds on the last."""
    task = store.enrol(name, f"/tasks/{name}.py")
    task.set_identity(TaskIdentity(Task(name, f"/tasks/{name}.py", "class Model: ..."), {}, CPU))
    peaks = {"flops": 10**8, "bytes_moved": 10**6, "peak_flops": 1e11, "peak_bandwidth": 1e10}
    task.set_info(TaskInfo(CPU, BASELINES, inputs=(MATRIX,), **peaks))
    rng = random.Random(0)
    best = None
    for number in range(1, trials + 1):
        common = {
            "parents": (best.number,) if best else (),
            "generation": number // 10,
            "candidate": Candidate(source(number), "structure"),
            "elapsed_s": number / 2,
        }
        if number % 5 == 0:
            failure = Failure(Reason.WRONG_VALUES, f"It differs. {MARKUP}")
            task.add_trial(Trial(number, f"k/{number}", "rejected", "mutate", model="a/b", failure=failure, **common))
            continue
        ms = (latency_ms or 5.0) * (1 + 4 / number + rng.random() / 2)
        trial = Trial(number, f"k/{number}", "accepted", "knobs", measurement=Measurement(ms), score=8 / ms, **common)
        improved = best is None or ms < best.measurement.latency_ms
        task.add_trial(trial, improved=improved)
        best = trial if improved else best
    task.add_reply("k/5", Reply("", "a/b", usage=Usage(1000, 0, 200, 0.25)))
    task.add_stage(StageRecord("grid_and_parallel", True, "occupancy is 95"))
    task.add_stage(StageRecord("block_tiling", False, ""))
    if latency_ms:
        kernels = (KernelUse("fused_kernel", 1, latency_ms, 64),)
        audit = Measurement(latency_ms, 0.02, 3e-7, 40, BASELINES, kernels, modes=("train", "eval"))
        task.set_winner(Winner(best.number, best.origin, latency_ms, BASELINES, audit))
    else:
        task.set_winner(Winner(None, "baseline", 4.0, BASELINES))
    task.set_elapsed(trials / 2)
    task.set_status("done", ended_by="time")


def write_campaign(out, latencies, *, trials=60, broken=(), **settings):
    with open_store(out) as store:
        store.start_run(Settings(**settings))
        for name, latency_ms in latencies.items():
            add_task(store, name, latency_ms, trials)
        for name in broken:
            store.enrol(name, name).set_status("failed", error=f"=line 3: {MARKUP}", exit_code=2)
        stages = {"compile": StageLoad(2, 0.6, 0.4, 3, trials), "measure": StageLoad(1, 0.9, 2.5, 6, trials)}
        store.update_run(Loads(trials / 2, trials, stages, {"compile": 0.6, "device": 0.9}), exit_code=0)
    return out

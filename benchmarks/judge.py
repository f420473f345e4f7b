"""How fair and how quick the judge is.

python benchmarks/judge.py fairness     the reference timed against itself; the target is within 3% of 1.0
python benchmarks/judge.py throughput   variants and new sources a second, beside a fresh process for each
python benchmarks/judge.py load         a candidate that is twice as fast, audited while every core is busy
python benchmarks/judge.py memory       the workers' peak memory over a model's weights, on the CPU
python benchmarks/judge.py trial TASK   the seconds that a new source takes, as a would-be leader and as a loser
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import psutil

from kopt.config.settings import Settings
from kopt.engine.interfaces import Evaluator
from kopt.engine.pools.local import open_local_workers
from kopt.records import Candidate, Measurement, Task
from kopt.source.tasks import load_task

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return {formula}

def get_inputs():
    return [torch.randn({shape})]
"""
WORKLOADS = {
    "cuda": [
        ("x.relu()", "64, 1024"),
        ("x.relu()", "1024, 2048"),
        ("x.softmax(-1)", "1024, 4096"),
        ("x * x.sigmoid()", "4096, 4096"),
        ("x @ x", "2560, 2560"),
        ("x @ x", "5120, 5120"),
        ("x @ x @ x", "8704, 8704"),
    ],
    "cpu": [("x.relu()", "64, 1024"), ("x.softmax(-1)", "1024, 1024"), ("x @ x", "1024, 1024")],
}
KERNEL = """
import torch
import triton
import triton.language as tl

@triton.jit
def swish_{name}(source, target, n, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    for step in range(STEPS):
        offsets = (tl.program_id(0) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + offsets, mask=offsets < n)
        tl.store(target + offsets, x * tl.sigmoid(x), mask=offsets < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        grid = (triton.cdiv(x.numel(), {block} * {steps}),)
        swish_{name}[grid](x, out, x.numel(), BLOCK={block}, STEPS={steps}, num_warps={warps})
        return out
"""
STACK = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear({width}, {width}, dtype=torch.bfloat16) for _ in range({layers})]
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)

def get_inputs():
    return [torch.randn(1, {width}, dtype=torch.bfloat16)]
"""
# The usual way to judge: a process for each candidate, one comparison and some timed calls.
FRESH_PROCESS = """
import time
device = {device!r}
if device == "cpu":
    import kopt.hw.cpu
    kopt.hw.cpu.activate()
x, model = torch.randn(256, 1024, device=device), ModelNew()
assert torch.allclose(model(x), x * x.sigmoid(), atol=1e-5)
start = time.perf_counter()
for _ in range(100):
    out = model(x)
out.sum().item()
print(time.perf_counter() - start)
"""


def task_of(formula: str, shape: str, *, allow_torch: bool = False) -> Task:
    return Task("workload", __file__, TASK.format(formula=formula, shape=shape), allow_torch=allow_torch)


async def fairness(settings: Settings, repeats: int) -> None:
    async with open_local_workers(settings, goes_ahead=False) as workers, AsyncExitStack() as stack:
        workloads = WORKLOADS[workers.devices[0].kind]
        evaluators: dict[tuple[str, str], Evaluator] = {}

        async def enter(workload: tuple[str, str]) -> None:
            evaluators[workload] = await stack.enter_async_context(
                workers.open(task_of(*workload, allow_torch=True), seeds=False)
            )

        print("| Workload | Reference, ms | Itself as a candidate: speed-ups in audits |\n|---|--:|---|")
        for start in range(0, len(workloads), workers.measure_slots):
            batch = workloads[start : start + workers.measure_slots]
            async with anyio.create_task_group() as group:
                for workload in batch:
                    group.start_soon(enter, workload)
            for formula, shape in batch:
                itself = task_of(formula, shape).source + "\nModelNew = Model\n"
                audits = [accepted(await evaluators[formula, shape].audit(itself)) for _ in range(repeats)]
                ratios = ", ".join(f"{audit.baselines_ms['eager'] / audit.latency_ms:.3f}" for audit in audits)
                print(f"| `{formula}`, {shape} | {audits[0].baselines_ms['eager']:.3g} | {ratios} |", flush=True)
            await stack.aclose()


def accepted(outcome: object) -> Measurement:
    if not isinstance(outcome, Measurement):
        sys.exit(f"an honest candidate failed: {outcome}")
    return outcome


async def rate(evaluator: Evaluator, candidates: Iterable[Candidate]) -> float:
    """Candidates a second, each compiled for the first time, checked and timed in full."""

    async def judge(candidate: Candidate) -> None:
        accepted(await evaluator.compile(candidate) or await evaluator.measure(candidate))

    batch, start = list(candidates), time.perf_counter()
    async with anyio.create_task_group() as group:
        for candidate in batch:
            group.start_soon(judge, candidate)
    return len(batch) / (time.perf_counter() - start)


async def throughput(settings: Settings, count: int) -> None:
    def source(name: object, block: int = 1024, steps: int = 1, warps: int = 4) -> str:
        return KERNEL.format(name=name, block=block, steps=steps, warps=warps)

    async with (
        open_local_workers(settings, goes_ahead=False) as workers,
        workers.open(task_of("x * x.sigmoid()", "256, 1024"), seeds=False) as evaluator,
    ):
        await rate(evaluator, [Candidate(source("tuned"), "tuned")])
        knobs = itertools.islice(itertools.product(range(2, 999), (128, 256, 512, 1024), (1, 2, 4)), 2 * count)
        variants = await rate(evaluator, (Candidate(source("tuned", b, s, w), "tuned") for s, b, w in knobs))
        sources = await rate(evaluator, (Candidate(source(number), str(number)) for number in range(count)))
        device = workers.devices[0].kind

    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(2):
            path = Path(folder, f"candidate{number}.py")
            path.write_text(source(f"fresh{time.time_ns()}") + FRESH_PROCESS.format(device=device))
            start = time.perf_counter()
            subprocess.run([sys.executable, str(path)], check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - start)
    fresh = 1 / min(seconds)
    print(f"knob variants a second   {variants:6.2f}   (target on an H100: 5)")
    print(
        f"new sources a second     {sources:6.2f}   {sources / fresh:.1f} times the next line (target on an H100: 10)"
    )
    print(f"a fresh process for each {fresh:6.2f}")


async def load(settings: Settings, repeats: int) -> None:
    twice = "(x @ x, x @ x)[0]"
    once = task_of("x @ x", "640, 640").source + "\nModelNew = Model\n"
    async with (
        open_local_workers(settings, lazy_baselines=True) as workers,
        workers.open(task_of(twice, "640, 640", allow_torch=True), seeds=False) as evaluator,
    ):
        for busy in (0, 2 * len(os.sched_getaffinity(0))):
            hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
            try:
                for _ in range(repeats):
                    audit = accepted(await evaluator.audit(once))
                    print(f"{busy} busy processes: {audit.speedup['eager']:.2f}x eager (2 is right), {audit.standing}")
            finally:
                for hog in hogs:
                    hog.kill()


async def memory(settings: Settings) -> None:
    layers, width = 64, 2048
    source = STACK.format(layers=layers, width=width)
    peak = 0

    def used() -> int:
        total = 0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().pss
        return total

    async def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, await anyio.to_thread.run_sync(used))
            await anyio.sleep(0.2)

    async with open_local_workers(settings, lazy_baselines=True) as workers, anyio.create_task_group() as group:
        async with workers.open(task_of("x.relu()", "8"), seeds=False):
            idle = used()
        group.start_soon(watch)
        async with workers.open(Task("stack", __file__, source, allow_torch=True), seeds=False) as evaluator:
            accepted(await evaluator.measure(Candidate(source + "\nModelNew = Model\n", "itself")))
        group.cancel_scope.cancel()
    weights = 2 * layers * width**2
    print(
        f"{weights / 2**20:.0f} MiB of bfloat16 weights; the workers grew by {(peak - idle) / weights:.1f} times that"
    )


async def trial(settings: Settings, path: str) -> None:
    task = replace(load_task(path, settings), allow_torch=True)
    async with (
        open_local_workers(settings, lazy_baselines=True) as workers,
        workers.open(task, seeds=False) as evaluator,
    ):
        for number, (role, best_ms) in enumerate([("first leader", None), ("leader", None), ("loser", 1e-6)]):
            start = time.perf_counter()
            accepted(await evaluator.measure(Candidate(task.source + "\nModelNew = Model\n", str(number)), best_ms))
            print(f"{role:<13}{time.perf_counter() - start:6.2f} s   (target for a BERT-sized model on an H100: 3)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("fairness", "throughput", "load", "memory", "trial"))
    parser.add_argument("task", nargs="?", default=str(Path(__file__).with_name("tasks") / "bert_padded.py"))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=2, help="audits of each workload")
    parser.add_argument("--count", type=int, default=30, help="new sources; twice as many variants")
    options = parser.parse_args()
    settings = Settings(device=("cpu" if options.what == "memory" else options.device,), max_autotune=False)
    if options.what == "fairness":
        anyio.run(fairness, settings, options.repeats)
    elif options.what == "load":
        anyio.run(load, settings, options.repeats)
    elif options.what == "memory":
        anyio.run(memory, settings)
    elif options.what == "trial":
        anyio.run(trial, settings, options.task)
    else:
        anyio.run(throughput, settings, options.count)


if __name__ == "__main__":
    main()

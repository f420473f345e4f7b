"""The engine's memory and the disk over a long search: real CPU workers, knob moves, an LLM on loopback, reports.

    python benchmarks/soak.py [--minutes 30] [--simulated] [--trace]

--simulated takes workers that need no CPU, and so runs about 40 trials a second.
--trace lists the lines whose allocations grew most after the warm-up. It exits with 1 if the memory is not flat.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import anyio
import psutil

from kopt.bench import workload
from kopt.bench.server import LoopbackServer
from kopt.config.settings import Settings
from kopt.engine.campaign.progress import Progress
from kopt.engine.campaign.run import run_campaign
from kopt.engine.pools.simulated import SimulatedWorkers

WARM_UP = 0.4  # of the run: its first audits and reports load libraries, and its caches fill
MOST_GROWTH_MB = 2.0
ROWS = 15
SAMPLES = 600  # they take memory in this process too


class Sample(NamedTuple):
    minutes: float
    trials: int
    megabytes: float


def serve(latency_s: float, line: Connection) -> None:
    """In a process of its own, so that its threads do not count as the engine's."""
    with LoopbackServer(workload.respond, median_s=latency_s, sigma=0.6, keep_calls=False) as server:
        line.send(server.url)
        line.recv()


def megabytes_in(folder: Path | str) -> float:
    """One entry at a time: `rglob` holds 650 bytes for every path, which would count as the engine's."""
    total = 0.0
    with suppress(OSError), os.scandir(folder) as entries:  # a worker may have just ended
        for entry in entries:
            with suppress(OSError):
                total += entry.stat(follow_symlinks=False).st_size / 1e6
                total += megabytes_in(entry.path) if entry.is_dir(follow_symlinks=False) else 0.0
    return total


async def soak(options: argparse.Namespace, url: str, folder: Path) -> list[Sample]:
    process, seconds = psutil.Process(), 60 * options.minutes
    samples: list[Sample] = []
    snapshots: list[Path] = []
    next_row_s = 0.0

    def on_progress(progress: Progress) -> None:
        nonlocal next_row_s
        (task,) = progress.tasks
        if task.status != "searching" or not task.time_left_s:
            return
        sample = Sample(task.elapsed_s / 60, task.trials.total, process.memory_info().rss / 1e6)
        if task.elapsed_s >= len(samples) * seconds / SAMPLES:
            samples.append(sample)
        if task.elapsed_s >= next_row_s:
            next_row_s += seconds / ROWS
            disk = f"{megabytes_in(folder / 'out'):9.1f} {megabytes_in(folder / 'tmp'):11.1f}"
            counts = f"{sample.trials:7} {process.num_fds():6} {process.num_threads():8}"
            print(f"{sample.minutes:7.1f} {sample.megabytes:7.1f} {counts} {disk}", flush=True)
        if options.trace and len(snapshots) < 2 and task.elapsed_s >= seconds * (WARM_UP, 0.95)[len(snapshots)]:
            snapshots.append(folder / f"snapshot{len(snapshots)}")
            tracemalloc.take_snapshot().dump(str(snapshots[-1]))

    settings = Settings(model=("openai/soak",), base_url=url, device=("cpu",), concurrency=2, time_limit=seconds)
    workers = SimulatedWorkers(device_s=0.025) if options.simulated else None
    print("minutes      MB  trials  files  threads   out, MB  TMPDIR, MB")
    result = await run_campaign(
        [workload.write_task(folder)], settings, folder / "out", workers=workers, on_progress=on_progress
    )
    if result.exit_code or result.tasks[0].ended_by != "time":
        sys.exit(f"The search ended early: {result.message or result.tasks[0].error or result.tasks[0].ended_by}")
    if len(snapshots) == 2:
        first, last = (tracemalloc.Snapshot.load(str(path)) for path in snapshots)
        print(*last.compare_to(first, "lineno")[:15], sep="\n")
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--trace", action="store_true")
    options = parser.parse_args()

    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(0.1 if options.simulated else 5.0, theirs), daemon=True)
    server.start()
    if options.trace:
        tracemalloc.start()
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = str(Path(folder, "tmp"))
        Path(tempfile.tempdir).mkdir()
        samples = anyio.run(soak, options, ours.recv(), Path(folder))

    warm = [sample for sample in samples if sample.minutes >= WARM_UP * options.minutes]
    early, late = warm[: len(warm) // 5], warm[-(len(warm) // 5) :]
    growth = statistics.median(each.megabytes for each in late) - statistics.median(each.megabytes for each in early)
    is_flat = growth < MOST_GROWTH_MB
    print(f"{late[-1].trials - early[0].trials} trials after the warm-up, in {time.process_time():.0f} s of CPU in all")
    print(
        f"{'ok' if is_flat else 'MISSED':>6}  MB of growth after the warm-up: {growth:.1f} (target < {MOST_GROWTH_MB})"
    )
    return int(not is_flat)


if __name__ == "__main__":
    sys.exit(main())

"""The engine alone: the real pipeline, store, log and reports, with workers that take no time.

    python benchmarks/engine.py [--trials 100000] [--strategy NAME] [--kernels 8]

Knob moves are drawn at random unless a strategy is named, which adds the time that it takes to think.
Each phase runs in a process of its own. It exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import msgspec
import psutil

from kopt.config.settings import Settings
from kopt.engine.campaign.progress import Progress
from kopt.engine.campaign.run import run_campaign
from kopt.engine.interfaces import Proposal, Study
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.engine.search import strategies
from kopt.records import Seed, Task, Trial

LEAST_TRIALS_A_SECOND = 500
MOST_MEGABYTES = 200
MOST_RESUME_S = 5
FLAT = 1.25  # the most that the last tenth may cost over the second

TASK = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x + 1


def get_inputs():
    return [torch.randn(4096)]
"""
KERNEL = """
STEP{n}_KNOBS = {{"BLOCK": 64, "UNROLL": 1, "SPLIT": 1}}
STEP{n}_CHOICES = {{"BLOCK": {blocks}, "UNROLL": {counts}, "SPLIT": {counts}}}


@triton.jit
def step{n}(x, out, BLOCK: tl.constexpr, UNROLL: tl.constexpr, SPLIT: tl.constexpr):
    for part in tl.static_range(UNROLL * SPLIT):
        offsets = (tl.program_id(0) * UNROLL * SPLIT + part) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(x + offsets, offsets < 4096) + {n}, offsets < 4096)

"""


def seed_source(kernels: int) -> str:
    """A candidate with far more knob settings than any run can try."""
    blocks, counts = tuple(2**power for power in range(3, 13)), tuple(range(1, 33))
    lines = ["import torch\nimport triton\nimport triton.language as tl\n"]
    lines += [KERNEL.format(n=n, blocks=blocks, counts=counts) for n in range(kernels)]
    lines += ["class ModelNew(torch.nn.Module):", "    def forward(self, x):", "        out = torch.empty_like(x)"]
    lines += [
        f"        step{n}[lambda meta: (4096 // meta['BLOCK'],)](x, out, **STEP{n}_KNOBS)" for n in range(kernels)
    ]
    return "\n".join([*lines, "        return out", ""])


class RandomMove:
    uses_llm = False

    def __init__(self, seed: Trial) -> None:
        assert seed.candidate is not None
        self.seed = seed
        self.candidate = seed.candidate

    def breed(self, shard: None, rng: random.Random) -> Proposal:
        source = self.candidate.source
        for _ in range(4):
            start = source.find('_KNOBS = {"BLOCK": 64', rng.randrange(len(source)))
            if start >= 0:
                values = {"BLOCK": 2 ** rng.randint(3, 12), "UNROLL": rng.randint(1, 32), "SPLIT": rng.randint(1, 32)}
                source = f"{source[:start]}_KNOBS = {json.dumps(values)}{source[source.index('}', start) + 1 :]}"
        return Proposal("knobs:random", (self.seed,), source, structure=self.candidate.structure)


async def random_moves(study: Study) -> None:
    class Given:
        uses_llm = False

        def breed(self, source: str, rng: random.Random) -> Proposal:
            return Proposal("compiler", source=source)

    async def keep_attempting() -> None:
        for number in numbers:
            await study.attempt(f"move/{number}", move)

    (seed,) = [await study.attempt("seed", Given(), seed.source) async for seed in study.seeds()]
    move = RandomMove(seed)
    numbers = itertools.count(study.next_index("move"))
    async with anyio.create_task_group() as group:
        for _ in range(study.window(uses_llm=False)):
            group.start_soon(keep_attempting)


def run_phase(options: argparse.Namespace) -> list[dict[str, float]]:
    """A sample at each snapshot of the run, and one after it."""
    process = psutil.Process()
    samples = []

    def sample(trials: int) -> None:
        age_s = time.monotonic() - started + startup_s
        megabytes = process.memory_info().rss / 1e6
        samples.append({"trials": trials, "wall_s": age_s, "cpu_s": time.process_time(), "megabytes": megabytes})

    def on_progress(progress: Progress) -> None:
        sample(progress.tasks[0].trials.total)

    async def main() -> None:
        table = {"trials": options.trials, "time_limit": 0}
        strategy = random_moves if options.strategy == "random" else strategies.get(options.strategy)
        settings = msgspec.convert({**table, "search": {"generations": 10**6}}, Settings)
        workers = SimulatedWorkers(seeds=[Seed("compiler", seed_source(options.kernels))])
        task = Task("add", str(options.phase / "add.py"), TASK)
        if not (options.phase / "campaign.db").exists():
            # The first report loads the plotting libraries, which would look like growth.
            await run_campaign([task], msgspec.structs.replace(settings, trials=10), options.phase, workers=workers)
        result = await run_campaign(
            [task], settings, options.phase, workers=workers, on_progress=on_progress, strategy=strategy
        )
        if result.tasks[0].trials.total != options.trials:
            sys.exit(f"The search ended after {result.tasks[0].trials.total} trials: {result.tasks[0].ended_by}")

    started = time.monotonic()
    startup_s = time.time() - options.spawned_at
    anyio.run(main)
    return samples


def spawn_phase(options: argparse.Namespace, out: str, trials: int) -> list[dict[str, float]]:
    flags = {"phase": out, "trials": trials, "strategy": options.strategy, "kernels": options.kernels}
    command = [sys.executable, __file__, *(f"--{flag}={value}" for flag, value in flags.items())]
    return json.loads(subprocess.check_output([*command, f"--spawned-at={time.time()}"]))


def stretch(samples: list[dict[str, float]], first: float, last: float) -> dict[str, float]:
    start, end = (next(sample for sample in samples if sample["trials"] >= trials) for trials in (first, last))
    trials = end["trials"] - start["trials"]
    return {
        "trials_a_second": trials / (end["wall_s"] - start["wall_s"]),
        "cpu_ms_a_trial": 1000 * (end["cpu_s"] - start["cpu_s"]) / trials,
        "megabytes": end["megabytes"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--strategy", default="random")
    parser.add_argument("--kernels", type=int, default=8, help="in the candidate, with three knobs each")
    parser.add_argument("--phase", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--spawned-at", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.phase:
        print(json.dumps(run_phase(options)))
        return 0

    total = options.trials
    with tempfile.TemporaryDirectory() as out:
        samples = spawn_phase(options, out, total)
        folder_bytes = sum(path.stat().st_size for path in Path(out).rglob("*"))
        resumed = spawn_phase(options, out, total + 1000)
    whole, early, late = (stretch(samples, a * total, b * total) for a, b in ((0, 1), (0.1, 0.2), (0.89, 0.99)))
    peak = max(sample["megabytes"] for sample in samples + resumed)
    resume_s = next(sample["wall_s"] for sample in resumed if sample["trials"] > total)

    for name, part in (("all", whole), ("second tenth", early), ("last tenth", late)):
        print(f"{name:>12}: " + ", ".join(f"{value:.2f} {unit.replace('_', ' ')}" for unit, value in part.items()))
    print(f"{folder_bytes / total:.0f} bytes on disk a trial")
    checks = [
        ("trials a second", whole["trials_a_second"], ">", LEAST_TRIALS_A_SECOND),
        ("peak MB, reports included", peak, "<", MOST_MEGABYTES),
        ("CPU time a trial, last tenth over second", late["cpu_ms_a_trial"] / early["cpu_ms_a_trial"], "<", FLAT),
        ("memory, last tenth over second", late["megabytes"] / early["megabytes"], "<", FLAT),
        ("seconds from process start to a resumed trial", resume_s, "<", MOST_RESUME_S),
    ]
    missed = False
    for name, value, sign, target in checks:
        is_met = value > target if sign == ">" else value < target
        missed |= not is_met
        print(f"{'ok' if is_met else 'MISSED':>6}  {name}: {value:.2f} (target {sign} {target})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

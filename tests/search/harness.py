"""Runs a strategy through the real engine on a virtual clock, with scripted measurements and replies."""

import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import anyio

from kopt.config.search import SearchSettings
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.engine.search import strategies
from kopt.records import Device, Failure, Profile, Reason, Seed
from kopt.store import read_campaign
from tests.engine.fakes import FakeProposer, campaign, kernel, stated_latency

GPU = Device("cuda", "NVIDIA H100 80GB HBM3", units=132)
TIME_LOOP = """
@triton.jit
def steps(x, w, h, n):
    for t in range(n):
        h = tl.sigmoid(tl.load(x + t) + tl.dot(h, w))
"""


class Workers(SimulatedWorkers):
    """A GPU whose seeds arrive `seed_gap_s` apart, for a module that makes the calls in `ops`."""

    def __init__(self, *, device=GPU, ops=None, seed_gap_s=0.0, **options):
        super().__init__(**{"device_s": 0.1, "compile_s": 0.2, "audit": lambda task, source: 0.5, **options})
        self.devices = (device,)
        self._ops = ops or {"linear": 1, "relu": 1}
        self._seed_gap_s = seed_gap_s

    @asynccontextmanager
    async def open(self, task, *, seeds=True):
        async with super().open(task, seeds=seeds) as evaluator:
            all_seeds = evaluator.seeds

            async def trickle():
                async for seed in all_seeds():
                    yield seed
                    await anyio.sleep(self._seed_gap_s)

            evaluator.info = replace(evaluator.info, ops=self._ops)
            evaluator.seeds = trickle
            yield evaluator


@dataclass
class Outcome:
    trials: list
    stages: list
    record: object
    loads: object = None

    @property
    def keys(self):
        return sorted(trial.key for trial in self.trials)

    @property
    def best(self):
        return max(self.trials, key=lambda trial: trial.score)

    def trial(self, key):
        return next(trial for trial in self.trials if trial.key == key)

    def parent_of(self, key):
        return self.trials[self.trial(key).parents[0] - 1].key

    def made_by(self, prefix):
        return [trial for trial in self.trials if trial.origin.startswith(prefix)]


def outcome_of(out):
    with read_campaign(out) as reader:
        task = reader.task("double")
        return Outcome(list(task.trials(sources=True)), task.stages(), task.record())


def run(out, name, pool, proposer=None, search=None, **settings):
    settings = {"time_limit": 0, **settings}
    strategy = strategies.get(name)
    result = campaign(out, strategy, pool=pool, proposer=proposer, search=SearchSettings(**search or {}), **settings)
    assert result.exit_code == 0, result.message
    return replace(outcome_of(out), loads=result.loads)


def tune(out, landscape, sources, name="auto", seed_gap_s=0.0, compile_slots=4, **settings):
    """With no LLM, from these seeds."""
    seeds = [Seed(f"recipe:{number}", source) for number, source in enumerate(sources, 1)]
    pool = Workers(
        seeds=seeds,
        judge=lambda task, source: landscape.measure(source),
        kernel_faults=lambda task, source: landscape.faults(source),
        kernel_times=lambda task, source: landscape.kernel_times(source),
        seed_gap_s=seed_gap_s,
        compile_slots=compile_slots,
    )
    return run(out, name, pool, **settings)


def judge(task, source):
    return Failure(Reason.WRONG_VALUES, "off by a mile") if "BROKEN" in source else stated_latency(task, source)


def code(score, variant, *, extra=""):
    return f"```python\n{kernel(1 / score, variant=variant)}{extra}```"


class Script(FakeProposer):
    """Answers each key with a kernel of the scripted score: a number, `(number, "persistent")`, or a text.

    A score of 0 is a kernel that the judge rejects. Keys that are not listed get `otherwise`.
    """

    def __init__(self, scores=None, otherwise=0.01, **options):
        super().__init__(respond=self._respond, **options)
        self.scores = scores or {}
        self.otherwise = otherwise
        self.requests = {}

    def _respond(self, request, name):
        key = name.split("/", 1)[1]
        self.requests[key] = request
        if key.startswith("advice/"):
            return '{"bound": "memory", "advice": "Fuse the two passes."}'
        if "/analysis" in key:
            return (
                '{"bottleneck": "a launch a step", "method": "persist", "plan": "Loop inside.", "expected_speedup": 9}'
            )
        entry = self.scores.get(key, self.otherwise)
        entry = entry(request, key) if callable(entry) else entry
        variant = re.sub(r"\W", "_", key)
        if isinstance(entry, str):
            return entry
        if isinstance(entry, tuple):
            return code(entry[0], variant, extra=TIME_LOOP)
        return code(entry, variant) if entry else code(1, variant, extra="BROKEN = True\n")


def scripted(out, name, script, *, counters=None, ops=None, seeds=(), **settings):
    """With an LLM, and unless `kind` says otherwise, nothing else."""
    profile = Profile("ncu", ({"name": "double", "time_ms": 1.0, **(counters or {})},))
    pool = Workers(judge=judge, profile=lambda task, source: profile, ops=ops, seeds=seeds)
    return run(out, name, pool, script, **{"kind": "llm", "model": script.llms, **settings})

"""A task, an LLM and strategies that are simple enough to reason about."""

import itertools
import random
import re
from dataclasses import dataclass
from unittest import mock

import anyio

from kopt.config.llm import USUAL_MAX_TOKENS
from kopt.config.settings import Settings
from kopt.engine.campaign.run import run_campaign
from kopt.engine.interfaces import Proposal, SearchOver
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.errors import Stopped
from kopt.records import Reply, Request, Task, Usage
from kopt.store import read_campaign
from tests.engine.virtual import run_virtually

TASK_SOURCE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x + x


def get_inputs():
    return [torch.randn(64)]
"""


def make_task(name="double", source=TASK_SOURCE, **fields):
    return Task(name, f"/nowhere/{name}.py", source, **fields)


def kernel(latency_ms=0.5, *, variant=0, block=64):
    """A candidate that says how fast it is. Each `variant` is a structure of its own."""
    return f"""\
import torch
import triton
import triton.language as tl

LATENCY_MS = {latency_ms}
DOUBLE_KNOBS = {{"BLOCK": {block}}}


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets))


class ModelNew(torch.nn.Module):
    latency_ms = LATENCY_MS

    def forward(self, x):
        out_{variant} = torch.empty_like(x)
        double[lambda meta: (64 // meta["BLOCK"],)](x, out_{variant}, **DOUBLE_KNOBS)
        return out_{variant}
"""


def stated_latency(task, source):
    """None for a file that holds a baseline."""
    stated = re.search(r"LATENCY_MS\w* = (\S+)", source)
    return stated and float(stated[1])


def workers(**options):
    return SimulatedWorkers(**{"judge": stated_latency, **options})


class FakeProposer:
    """Answers each name with a kernel of its own, unless `respond(request, name)` says otherwise."""

    def __init__(self, latency_s=1.0, respond=None, llms=("fake/model",), price=None, lasts=None, output_tokens=300):
        self.llms = llms
        self.latency_s = latency_s
        self.respond = respond or self._a_new_kernel
        self.price = price  # dollars a token
        self.lasts = lasts  # the number of requests before its last key dies
        self.output_tokens = output_tokens
        self.asked = []
        self.answered = []
        self.in_flight = 0
        self.peak = 0

    def worst_case(self, request):
        return self._usage(request.max_tokens or USUAL_MAX_TOKENS)

    async def complete(self, request, name):
        if self.lasts is not None and len(self.asked) >= self.lasts:
            raise Stopped("No usable key is left.")
        self.asked.append(name)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            await anyio.sleep(self.latency_s() if callable(self.latency_s) else self.latency_s)
        finally:
            self.in_flight -= 1
        self.answered.append(name)
        usage = self._usage(min(self.output_tokens, request.max_tokens or USUAL_MAX_TOKENS))
        return Reply(self.respond(request, name), request.model or self.llms[0], usage=usage)

    def _usage(self, output_tokens):
        return Usage(100, 0, output_tokens, None if self.price is None else self.price * (100 + output_tokens))

    @staticmethod
    def _a_new_kernel(request, name):
        rng = random.Random(name)
        return f"```python\n{kernel(round(rng.uniform(0.3, 2), 6), variant=rng.getrandbits(48))}```"


class Ask:
    uses_llm = True

    def breed(self, shard, rng):
        return Proposal("ask", request=Request("You write kernels.", "Write one."))


@dataclass
class Given:
    source: str
    uses_llm = False

    def breed(self, shard, rng):
        return Proposal("given", source=self.source)


class Tweak:
    """A knob move on the study's best trial, which it takes as its shard."""

    uses_llm = False

    def breed(self, study, rng):
        source = kernel(round(rng.uniform(0.3, 2), 9))
        return Proposal("tweak", (study.best,), source=source, structure="tweaked") if study.best else None


def loops(*, llm=True, knobs=True):
    """A strategy that keeps both windows full until the study ends it."""

    async def keep_attempting(study, prefix, numbers, operator):
        try:
            while True:
                if await study.attempt(f"{prefix}/{next(numbers)}", operator, study) is None:
                    await anyio.sleep(0.5)
        except SearchOver:
            pass

    async def strategy(study):
        async with anyio.create_task_group() as tasks:
            for prefix, operator, is_on in (("ask", Ask(), llm and study.llms), ("tweak", Tweak(), knobs)):
                if operator.uses_llm is False and is_on:
                    await study.attempt("seed", Given(kernel(1.5)))
                numbers = itertools.count(study.next_index(prefix))
                for _ in range(study.window(operator.uses_llm) if is_on else 0):
                    tasks.start_soon(keep_attempting, study, prefix, numbers, operator)

    return strategy


def campaign(out, strategy=None, *, tasks=None, pool=None, proposer=None, alongside=None, run=None, **settings):
    """Run on a virtual clock. `alongside(scope)` runs beside it, and cancelling `scope` is as sudden as a kill."""

    async def main():
        result = None
        async with anyio.create_task_group() as group:
            if alongside:
                group.start_soon(alongside, group.cancel_scope)
            result = await run_campaign(
                tasks or [make_task()],
                Settings(proposer=settings.pop("kind", None), **settings),
                out,
                workers=pool or workers(),
                proposer=proposer,
                strategy=strategy,
                **{"reports": False, **(run or {})},
            )
            group.cancel_scope.cancel()
        return result

    try:
        # Flushing is most of these tests' time, and none of them can cut the power.
        with mock.patch("os.fsync"):
            return run_virtually(main())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


def stored_trials(out, name="double"):
    with read_campaign(out) as reader:
        return list(reader.task(name).trials(sources=True))

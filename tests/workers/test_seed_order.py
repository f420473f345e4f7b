from contextlib import AsyncExitStack

import pytest

from kopt.engine.pools.local.evaluator import LocalEvaluator
from kopt.records import Seed
from tests.engine.fakes import make_task


@pytest.mark.anyio
async def test_seeds_come_by_rank_and_every_reading_repeats_the_last():
    evaluator = LocalEvaluator(None, make_task(), AsyncExitStack())
    for origin, rank in (("late", 3), ("early", 1), ("middle", 2)):
        evaluator._add_seed(Seed(origin, "", rank=rank))
    assert (await anext(evaluator.seeds())).origin == "early"
    evaluator._add_seed(Seed("best", "", rank=0))
    for _ in range(2):
        assert [seed.origin async for seed in evaluator.seeds()] == ["early", "best", "middle", "late"]

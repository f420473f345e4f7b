import pytest

from kopt.engine.pools.local.seeding import Seeding
from kopt.records import Seed


@pytest.mark.anyio
async def test_seeds_come_by_rank_and_every_reading_repeats_the_last():
    seeding = Seeding()
    for origin, rank in (("late", 3), ("early", 1), ("middle", 2)):
        seeding.add(Seed(origin, "", rank=rank))
    assert (await anext(seeding.seeds())).origin == "early"
    seeding.add(Seed("best", "", rank=0))
    for _ in range(2):
        assert [seed.origin async for seed in seeding.seeds()] == ["early", "best", "middle", "late"]

"""A task on a crowded GPU starts no process that it can do without. The workers here are the machine's own."""

import anyio
import pytest

from kopt.config.settings import Settings
from kopt.engine.pools.local import open_local_workers
from kopt.engine.pools.local.pool import LocalWorkers
from kopt.records import Candidate, Measurement
from kopt.source.tasks import load_task
from tests.judge.test_tricks import SWISH, candidate


@pytest.mark.slow
@pytest.mark.parametrize(("is_crowded", "referees", "has_spares"), [(True, 1, False), (False, 2, True)])
def test_referees_and_runners_are_started_as_the_crowd_allows(tmp_path, monkeypatch, is_crowded, referees, has_spares):
    monkeypatch.setattr(LocalWorkers, "is_crowded", is_crowded)
    (tmp_path / "task.py").write_text(SWISH)
    roles = []

    async def main():
        async with open_local_workers(Settings(threads=1, max_autotune=False)) as pool:
            spawn = pool.fork_server.spawn
            pool.fork_server.spawn = lambda role, *more, **named: roles.append(role) or spawn(role, *more, **named)
            async with pool.open(load_task(tmp_path / "task.py", Settings()), seeds=False) as evaluator:
                assert evaluator.has_all_baselines == is_crowded
                await evaluator.all_baselines()
                assert "compile" in evaluator.info.baselines_ms
                new = Candidate(candidate("return launch(x)"), "a")
                variant = Candidate(candidate("return launch(x)", block=128), "a")
                for each in (new, variant):
                    assert await evaluator.compile(each) is None
                    assert isinstance(await evaluator.measure(each), Measurement)

    anyio.run(main)
    assert roles.count("referee") == referees
    assert (roles.count("runner") > 1) == has_spares

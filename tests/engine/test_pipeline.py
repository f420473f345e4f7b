"""The pipeline's flow, and its fairness between tasks and kinds of work, on a virtual clock."""

import itertools
import random
from collections import Counter

import anyio
import pytest

from kopt.records import Failure, Reason, Seed
from tests.engine.fakes import (
    Ask,
    FakeProposer,
    Given,
    campaign,
    kernel,
    loops,
    make_task,
    stated_latency,
    stored_trials,
    workers,
)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_random_campaigns_end_with_every_bound_kept(tmp_path, seed):
    rng = random.Random(seed)
    tasks = [make_task(f"task{number}") for number in range(rng.randint(1, 4))]
    concurrency, limit = rng.choice([1, 2, 8]), rng.choice([None, 1, 7, 30])
    pool = workers(
        device_s=lambda task: rng.choice([0, 0.3, 0.3, 4]),
        compile_s=lambda task: rng.expovariate(2),
        baselines_s=lambda task: rng.uniform(0, 10),
        devices=rng.randint(1, 3),
        compile_slots=rng.randint(1, 4),
        open_tasks=rng.randint(1, 4),
        fault_rate=rng.choice([0, 0.05]),
        seed=seed,
        judge=lambda task, source: Failure(Reason.CRASH, "") if rng.random() < 0.2 else stated_latency(task, source),
        audit=lambda task, source: stated_latency(task, source) or 1.0,  # a baseline states none
    )
    replies = ["Sorry, no.", f"```python\n{kernel()}```", *(f"```\n{kernel(variant=n)}```" for n in range(1, 9))]
    proposer = FakeProposer(lambda: rng.lognormvariate(1, 1), lambda request, name: rng.choice(replies))
    in_flight, returned = [], Counter()
    strategy = loops(knobs=rng.random() < 0.7)
    windows = {}

    async def watched(study):
        attempt = study.attempt
        windows[study.task.name] = study.window(True) + study.window(False)

        async def counting(key, operator, shard=None):
            trial = await attempt(key, operator, shard)
            if trial:
                returned[study.task.name, trial.number, trial.key] += 1
            return trial

        study.attempt = counting
        await strategy(study)

    result = campaign(
        tmp_path,
        watched,
        tasks=tasks,
        pool=pool,
        proposer=proposer,
        concurrency=concurrency,
        trials=limit,
        time_limit=0 if limit else 15,
        run={"on_progress": lambda progress: in_flight.append(progress.loads)},
    )

    assert result.exit_code == 0
    stored = {task.name: stored_trials(tmp_path, task.name) for task in tasks}
    assert returned == Counter((name, trial.number, trial.key) for name in stored for trial in stored[name])
    for trials in stored.values():
        assert [trial.number for trial in trials] == list(range(1, (limit or len(trials)) + 1))
    bought = {f"{name}/{trial.key}" for name in stored for trial in stored[name] if trial.model}
    assert sorted(proposer.asked) == sorted(bought)
    assert proposer.peak <= concurrency
    for loads in in_flight:
        assert all(stage.active <= stage.slots for stage in loads.stages.values())
        assert sum(stage.active + stage.queued for stage in loads.stages.values()) <= sum(windows.values())
    for device in range(len(pool.devices)):
        timings = [timing for timing in pool.timings if timing.device == device]
        assert all(first.end <= second.start for first, second in itertools.pairwise(timings))


def test_replies_keep_one_device_busy(tmp_path):
    rng = random.Random(0)
    proposer = FakeProposer(lambda: 2 * rng.lognormvariate(0, 0.6))
    result = campaign(tmp_path, loops(knobs=False), pool=workers(device_s=0.15), proposer=proposer, time_limit=30)
    in_time = [trial for trial in stored_trials(tmp_path) if 10 < trial.elapsed_s <= 30]
    assert len(in_time) / 20 > 0.95 / 0.15
    assert result.loads.max_requests_in_flight == 16


def test_a_flood_of_attempts_is_bred_only_as_room_appears(tmp_path):
    ages = []

    class Watching(Ask):
        def breed(self, finished, rng):
            self.finished_then = len(finished)
            return super().breed(finished, rng)

    async def flood(study):
        finished = []

        async def one(number):
            operator = Watching()
            finished.append(await study.attempt(f"ask/{number}", operator, finished))
            ages.append((len(finished) - operator.finished_then) / study.window(True))

        async with anyio.create_task_group() as group:
            for number in range(80):
                group.start_soon(one, number)

    campaign(tmp_path, flood, pool=workers(device_s=1), proposer=FakeProposer(0.1), concurrency=2)
    assert len(ages) == 80
    assert max(ages) <= 1.2


@pytest.mark.parametrize("uses_llm", [False, True])
def test_a_busy_device_stops_the_breeder_and_each_timing_lets_one_more_through(tmp_path, uses_llm):
    bred_at = []

    class Noting:
        def __init__(self):
            self.uses_llm = uses_llm

        def breed(self, shard, rng):
            bred_at.append(round(anyio.current_time()))
            return (Ask() if uses_llm else Given(kernel(variant=len(bred_at)))).breed(shard, rng)

    async def flood(study):
        async with anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(study.attempt, f"child/{number}", Noting())

    pool = workers(device_s=1, compile_slots=2)
    result = campaign(tmp_path, flood, pool=pool, proposer=FakeProposer(0), concurrency=1)
    # One job rests in the breeder, one in screen, three in compile and two in measure.
    assert bred_at == [0] * 7 + list(range(1, 24))
    assert result.tasks[0].trials.accepted == 30


def test_a_seed_does_not_queue_behind_knob_moves(tmp_path):
    async def strategy(study):
        async with anyio.create_task_group() as group:
            group.start_soon(loops(llm=False), study)
            await anyio.sleep(20.5)
            await study.attempt_seed("late", Seed("recipe", kernel(variant=1)))

    campaign(tmp_path, strategy, pool=workers(device_s=1, compile_slots=16), time_limit=30)
    assert [trial.elapsed_s for trial in stored_trials(tmp_path) if trial.key == "late"] == [pytest.approx(22)]


def test_no_two_prompts_in_flight_are_the_same(tmp_path):
    in_flight, seen = Counter(), []

    class Watching(FakeProposer):
        async def complete(self, request, name):
            in_flight[request.prompt] += 1
            seen.append((request.prompt, in_flight[request.prompt]))
            try:
                return await super().complete(request, name)
            finally:
                in_flight[request.prompt] -= 1

    rng = random.Random(0)
    proposer = Watching(lambda: rng.uniform(1, 5))
    tasks = [make_task("one"), make_task("two")]
    campaign(tmp_path, loops(knobs=False), tasks=tasks, proposer=proposer, concurrency=6, trials=20)
    assert {copies for _, copies in seen} == {1}
    assert proposer.peak == len({prompt for prompt, _ in seen}) == 6


def test_knob_moves_fill_the_gaps_between_slow_replies(tmp_path):
    proposer = FakeProposer(20)
    result = campaign(tmp_path, loops(), pool=workers(device_s=0.5), proposer=proposer, concurrency=2, time_limit=59)
    assert result.loads.pools["device"] > 0.95
    assert result.loads.pools["llm"] > 0.95
    # The two replies that arrive at 20 s wait for the timing in progress, not for the queue of knob moves.
    first_replies = [trial.elapsed_s for trial in stored_trials(tmp_path) if trial.model][:2]
    assert max(first_replies) <= 21.5


def test_a_flood_of_replies_leaves_knob_moves_a_share(tmp_path):
    campaign(tmp_path, loops(), pool=workers(device_s=1), proposer=FakeProposer(0.1), time_limit=100)
    origins = Counter(trial.origin for trial in stored_trials(tmp_path) if trial.elapsed_s < 100)
    assert 2.5 < origins["ask"] / origins["tweak"] < 4.5


def test_tasks_share_the_device_by_time(tmp_path):
    pool = workers(device_s=lambda task: 3 if task.name == "slow" else 0.3)
    campaign(tmp_path, loops(), tasks=[make_task("slow"), make_task("quick")], pool=pool, time_limit=60)
    seconds = Counter()
    for timing in pool.timings:
        seconds[timing.task] += timing.end - timing.start
    assert 0.7 < seconds["quick"] / seconds["slow"] < 1.4


def test_a_slow_task_does_not_take_every_request(tmp_path):
    pool = workers(device_s=lambda task: 10 if task.name == "slow" else 0, devices=2)
    tasks = [make_task("slow"), make_task("quick")]
    result = campaign(
        tmp_path, loops(knobs=False), tasks=tasks, pool=pool, proposer=FakeProposer(1), concurrency=4, time_limit=60
    )
    assert result.tasks[1].trials.total > 3 * result.tasks[0].trials.total


def test_the_time_limit_counts_from_the_baselines_and_drops_queued_knob_moves(tmp_path):
    pool = workers(baselines_s=100, device_s=4, compile_slots=16)
    (task,) = campaign(tmp_path, loops(), pool=pool, time_limit=10).tasks
    assert (task.ended_by, task.trials.total, task.elapsed_s) == ("time", 3, pytest.approx(12))


def test_a_hung_knob_move_does_not_outlast_the_limit_for_long(tmp_path):
    times = iter([1, 1000])
    (task,) = campaign(tmp_path, loops(), pool=workers(device_s=lambda task: next(times, 1)), time_limit=10).tasks
    assert (task.status, task.trials.total) == ("done", 1)
    assert task.elapsed_s < 20


def test_replies_asked_for_in_time_are_still_judged(tmp_path):
    result = campaign(tmp_path, loops(knobs=False), proposer=FakeProposer(300), concurrency=3, time_limit=10)
    assert result.spend.calls == result.tasks[0].trials.accepted == 3


def test_queued_seeds_outlast_the_time_limit_only_until_there_is_a_result(tmp_path):
    async def judge_seeds(study):
        async with anyio.create_task_group() as group:
            async for seed in study.seeds():
                group.start_soon(study.attempt, seed.origin, Given(seed.source))

    seeds = [Seed(f"recipe{n}", kernel(variant=n)) for n in range(10)]
    result = campaign(tmp_path, judge_seeds, pool=workers(seeds=seeds, compile_s=3, device_s=20), time_limit=10)
    assert result.tasks[0].trials.accepted == 2  # the first, and the one that had the device by then

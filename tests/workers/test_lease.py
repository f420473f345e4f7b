import itertools
import random
import socket
from types import SimpleNamespace

import anyio
import pytest

from kopt.engine.pools.local.lease import DeviceLease, DeviceMemory
from kopt.hw.worker.channel import Channel

pytestmark = pytest.mark.anyio


async def dawdle(rng):
    for _ in range(rng.randrange(4)):
        await anyio.lowlevel.checkpoint()


@pytest.mark.parametrize("seed", range(25))
async def test_a_timing_is_always_alone_and_nobody_starves(seed):
    rng, holding, paused, served = random.Random(seed), {}, set(), []
    lease = DeviceLease(latecomers_s=seed % 2 / 4, pause=lambda name, on: (paused.add if on else paused.remove)(name))

    async def worker(name):
        for hold in rng.choices(["shared", "exclusive", "none"], k=20):
            holding.pop(name, None)
            preempts = rng.random() < 0.5
            is_contested = await lease.change(name, hold, preempts=preempts)
            if hold != "none":
                holding[name] = hold
            if hold == "exclusive":
                assert holding.keys() - paused == {name} and is_contested == bool(paused)
                assert preempts or not paused
            assert "exclusive" not in holding.values() or len(holding.keys() - paused) == 1
            await dawdle(rng)
        holding.pop(name, None)
        lease.release(name)
        served.append(name)

    async def quitter():
        with anyio.CancelScope() as scope:
            await dawdle(rng)
            scope.cancel()
            await lease.change("quitter", "exclusive")
        lease.release("quitter")

    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(quitter)
            for name in range(6):
                group.start_soon(worker, name)
    assert sorted(served) == list(range(6)) and not paused


async def test_a_timing_that_may_preempt_pauses_a_check_that_never_gives_way():
    pauses = []
    lease = DeviceLease(latecomers_s=0.01, pause=lambda *pause: pauses.append(pause))
    await lease.change("check", "shared")
    assert await lease.change("timing", "exclusive", preempts=True)
    assert pauses == [("check", True)]
    assert not await lease.change("timing", "shared")
    assert pauses == [("check", True), ("check", False)]


async def test_a_waiting_timing_is_not_passed_by_later_checks():
    lease, order = DeviceLease(latecomers_s=0), []

    async def take(name, hold):
        await lease.change(name, hold)
        order.append(name)
        lease.release(name)

    await lease.change("first", "shared")
    async with anyio.create_task_group() as group:
        group.start_soon(take, "timing", "exclusive")
        group.start_soon(take, "check", "shared")
        await anyio.wait_all_tasks_blocked()
        assert order == []
        lease.release("first")
    assert order == ["timing", "check"]


async def test_brief_checks_pass_a_waiting_timing_only_while_a_slow_check_holds_it_up():
    lease, order = DeviceLease(latecomers_s=0), []

    async def take(name, hold):
        await lease.change(name, hold, is_brief=True)
        order.append(name)

    await lease.change("slow", "shared")
    async with anyio.create_task_group() as group:
        steps = [("audit", "exclusive"), ("early", "shared"), "slow", ("late", "shared"), "early", "audit"]
        for step in steps:
            lease.release(step) if isinstance(step, str) else group.start_soon(take, *step)
            await anyio.wait_all_tasks_blocked()
    assert order == ["early", "audit", "late"]


async def test_checks_may_join_for_longer_while_they_outnumber_the_waiting_timings(monkeypatch):
    lease, order, began = DeviceLease(latecomers_s=100), [], anyio.current_time()

    async def take(name, hold):
        await lease.change(name, hold)
        order.append(name)
        lease.release(name)

    await lease.change("first", "shared")
    await lease.change("second", "shared")
    monkeypatch.setattr("kopt.engine.pools.local.lease.anyio.current_time", lambda: began + 200)
    async with anyio.create_task_group() as group:
        for name, hold in (("timing", "exclusive"), ("early", "shared"), ("another", "exclusive"), ("late", "shared")):
            group.start_soon(take, name, hold)
            await anyio.wait_all_tasks_blocked()
        lease.release("first")
        lease.release("second")
    assert order == ["early", "timing", "another", "late"]


async def test_tasks_are_admitted_by_memory_and_one_that_is_alone_always_is():
    memory, entered = DeviceMemory(100), []

    async def task(name, resident, peak):
        async with memory.admit(resident, peak):
            entered.append((name, memory.tasks))

    async with anyio.create_task_group() as group, memory.admit(30, 40):
        group.start_soon(task, "huge", 200, 200)
        group.start_soon(task, "small", 20, 10)
        await anyio.wait_all_tasks_blocked()
        assert entered == [("small", 2)]
    assert entered == [("small", 2), ("huge", 1)]


async def test_a_large_job_is_not_passed_by_small_ones():
    memory, order = DeviceMemory(100), []

    async def job(size):
        async with memory.borrow(size):
            order.append(size)

    async with anyio.create_task_group() as group, memory.borrow(50):
        group.start_soon(job, 90)
        group.start_soon(job, 10)
        await anyio.wait_all_tasks_blocked()
        assert order == []
    assert order == [90, 10]


async def test_a_long_check_that_asks_again_lets_a_waiting_timing_go_first():
    lease, order = DeviceLease(), []

    async def time_it():
        await lease.change("timing", "exclusive")
        order.append("timing")
        lease.release("timing")

    await lease.change("check", "shared")
    async with anyio.create_task_group() as group:
        group.start_soon(time_it)
        await anyio.wait_all_tasks_blocked()
        await lease.change("check", "shared")
        order.append("check")
    assert order == ["timing", "check"]


def test_the_time_that_a_worker_was_paused_for_counts_against_no_deadline(monkeypatch):
    monkeypatch.setattr("kopt.hw.worker.channel.time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        with pytest.raises(TimeoutError):
            Channel(ours).wait(0.06)
        Channel(theirs).send("late")
        assert Channel(ours).wait(1.0) < 0.1

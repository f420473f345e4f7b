import anyio
import pytest

from kopt.engine.interfaces import LLMsGone, SearchOver
from kopt.errors import InputError
from kopt.records import Request
from tests.engine.fakes import FakeProposer, Given, campaign, kernel, loops, make_task, workers


def test_trials_count_over_all_runs(tmp_path):
    proposer = FakeProposer()
    for limit, expected in ((0, 0), (5, 5), (5, 5), (3, 5), (12, 12)):
        (task,) = campaign(tmp_path, loops(knobs=False), proposer=proposer, trials=limit).tasks
        assert task.trials.total == len(proposer.asked) == expected
        assert (task.status, task.ended_by) == ("done", "trials")


def test_an_attempt_that_breeds_nothing_gives_its_trial_back(tmp_path):
    class Barren:
        uses_llm = False

        def breed(self, shard, rng):
            return None

    async def strategy(study):
        async with anyio.create_task_group() as group:
            group.start_soon(study.attempt, "barren", Barren())
            group.start_soon(study.attempt, "fertile", Given(kernel()))

    assert campaign(tmp_path, strategy, trials=1).tasks[0].trials.accepted == 1


@pytest.mark.parametrize("budget", [500, 3000, 50_000])
def test_tokens_are_used_up_but_never_overshot(tmp_path, budget):
    tasks = [make_task("a"), make_task("b")]
    for _ in range(2):
        proposer = FakeProposer(output_tokens=min(budget // 2, 2000))
        result = campaign(tmp_path, loops(knobs=False), tasks=tasks, proposer=proposer, kind="llm", token_budget=budget)
        assert budget - 100 - max(256, proposer.output_tokens) <= result.spend.tokens <= budget
        assert result.spend.calls > 0
        assert result.exit_code == 0
        assert "budget" in {task.ended_by for task in result.tasks}
    assert proposer.asked == []


def test_replies_that_use_all_their_room_cannot_overshoot_the_cost(tmp_path):
    proposer = FakeProposer(price=1e-6, output_tokens=10**6)
    result = campaign(tmp_path, loops(knobs=False), proposer=proposer, kind="llm", max_cost=0.2)
    assert 0.19 < result.spend.cost_usd <= 0.2
    assert proposer.peak == 6


def test_a_cost_limit_needs_a_price(tmp_path):
    with pytest.raises(InputError, match="price of fake/model"):
        campaign(tmp_path / "out", loops(), proposer=FakeProposer(), max_cost=1)
    assert not (tmp_path / "out").exists()


def test_an_unknown_price_is_not_reported_as_free(tmp_path):
    assert campaign(tmp_path, loops(knobs=False), proposer=FakeProposer(), trials=2).spend.cost_usd is None


def test_advice_is_bought_once_and_within_the_budget(tmp_path):
    async def strategy(study):
        assert (await study.consult("why/1", Request("", "Why?"))).text == "Memory."
        with pytest.raises(LLMsGone):
            await study.consult("why/2", Request("", "And why?"))

    proposer = FakeProposer(respond=lambda request, name: "Memory.")
    for _ in range(2):
        result = campaign(tmp_path, strategy, proposer=proposer, token_budget=500)
    assert (len(proposer.asked), result.spend.tokens, result.tasks[0].trials.total) == (1, 400, 0)


def test_with_no_key_left_the_built_in_search_goes_on(tmp_path):
    notices = []
    run = {"on_progress": lambda progress: notices.extend(progress.notices)}
    pool = workers(device_s=0.5)
    result = campaign(tmp_path, loops(), pool=pool, proposer=FakeProposer(lasts=3), time_limit=20, run=run)
    assert (result.exit_code, result.spend.calls, result.tasks[0].ended_by) == (0, 3, "time")
    assert notices.count("No usable key is left. The built-in search goes on.") == 1


def test_with_no_key_left_and_nothing_else_it_stops_ready_to_resume(tmp_path):
    result = campaign(tmp_path, loops(knobs=False), proposer=FakeProposer(lasts=3), kind="llm", trials=9)
    assert (result.exit_code, result.message) == (4, "No usable key is left.")
    assert (result.tasks[0].status, result.tasks[0].trials.total) == ("stopped", 3)

    proposer = FakeProposer()
    result = campaign(tmp_path, loops(knobs=False), proposer=proposer, kind="llm", trials=9)
    assert (result.exit_code, result.tasks[0].trials.total, len(proposer.asked)) == (0, 9, 6)


def test_the_llm_proposer_needs_a_model(tmp_path):
    with pytest.raises(InputError, match="--model"):
        campaign(tmp_path, loops(), kind="llm")


def test_the_built_in_proposer_sends_nothing(tmp_path):
    proposer = FakeProposer()
    assert campaign(tmp_path, loops(), proposer=proposer, kind="builtin", trials=5).tasks[0].trials.total == 5
    assert proposer.asked == []


def test_a_dead_server_does_not_hold_the_run_past_its_limit_or_pass_for_success(tmp_path):
    class InAnOutage(FakeProposer):
        async def complete(self, request, name):
            while name not in self.asked:
                await anyio.sleep(1)
            raise SearchOver

        def withdraw(self, name):
            self.asked.append(name)

    result = campaign(tmp_path, loops(knobs=False), proposer=InAnOutage(), kind="llm", time_limit=10)
    assert (result.exit_code, result.tasks[0].status) == (4, "stopped")
    assert result.elapsed_s < 12


def test_a_models_graphs_share_one_time_limit_and_the_costliest_takes_what_is_left(tmp_path):
    tasks = [make_task("step", share=0.7), make_task("prompt", share=0.3)]
    result = campaign(tmp_path, loops(knobs=False), tasks=tasks, proposer=FakeProposer(), time_limit=100)
    assert [task.elapsed_s for task in result.tasks] == pytest.approx([100, 30], abs=5)

"""What ends up in best_operator.py."""

from dataclasses import replace

import anyio
import pytest

from kopt.engine.campaign.interrupt import Interrupt
from kopt.records import Failure, Measurement, Profile, Reason
from kopt.store import read_campaign
from tests.engine.fakes import Given, campaign, kernel, loops, make_task, stated_latency, workers

BASELINES = {"eager": 2.0, "compile": 1.0}
WRONG = Failure(Reason.WRONG_VALUES, "It is wrong on unseen inputs.")


def finish(out, sources, audits=None, **options):
    """`audits` gives an audit's outcome by the latency that the search saw, where the two differ."""
    audited = []

    def audit(task, text):
        audited.append(stated_latency(task, text) or ("compile" if "torch.compile(" in text else "eager"))
        return (audits or {}).get(audited[-1], BASELINES.get(audited[-1], audited[-1]))

    async def strategy(study):
        for source in sources:
            await study.attempt(f"given/{study.next_index('given')}", Given(source))

    pool = workers(audit=audit, baselines_ms=BASELINES)
    vars(pool).update(options)
    (task,) = campaign(out, strategy, pool=pool).tasks
    return task.winner, audited, (out / "double/best_operator.py").read_text()


def test_one_audit_is_enough_and_its_figure_is_reported(tmp_path):
    winner, audited, text = finish(tmp_path, [kernel(0.51, variant=1), kernel(0.5)], {0.5: 0.52})
    assert (winner.trial, winner.latency_ms, audited) == (2, 0.52, [0.5])
    assert winner.speedup == pytest.approx({"eager": 2 / 0.52, "strongest": 1 / 0.52})
    assert stated_latency(None, text) == 0.5


@pytest.mark.parametrize(("trial_ms", "origin", "held_ms"), [(1.2, "given", 1.2), (1.8, "baseline", 1.5)])
def test_a_baseline_that_its_first_timing_flattered_hides_no_better_result(tmp_path, trial_ms, origin, held_ms):
    truth = {"eager": 3.0, "compile": 1.5, "graph": 2.4}

    def audit(task, text):
        ms = stated_latency(task, text) or truth["compile" if "torch.compile(" in text else "graph"]
        return Measurement(ms, baselines_ms=truth, modes=("train", "eval"))

    async def strategy(study):
        await study.attempt("given/1", Given(kernel(trial_ms)))

    (task,) = campaign(tmp_path, strategy, pool=workers(audit=audit, baselines_ms=truth | {"graph": 0.9})).tasks
    assert (task.winner.origin, task.winner.latency_ms) == (origin, held_ms)


def slow_to_compile(seconds, **options):
    return workers(baselines_ms={"eager": 2.0}, compiled_ms={"compile": 0.25}, compiled_s=seconds, **options)


def test_the_search_goes_ahead_of_the_compiled_baseline_and_no_claim_does(tmp_path):
    shown = []
    pool = slow_to_compile(300, device_s=1)
    result = campaign(tmp_path, loops(llm=False), pool=pool, time_limit=90, run={"on_progress": shown.append})
    (task,) = result.tasks
    assert task.trials.total > 80 and task.best_latency_ms < 0.5 and result.elapsed_s >= 300
    assert (task.winner.baseline, task.info.baselines_ms) == ("compile", {"eager": 2.0, "compile": 0.25})
    early = [progress.tasks[0] for progress in shown if 1 < progress.elapsed_s < 299]
    assert {(each.baselines_ms, each.phase) for each in early} == {(None, "building the compile baseline")}
    assert not any(each.winner.trial for each in early)


def test_an_interrupt_before_the_compiled_baseline_crowns_nothing_and_a_resume_keeps_the_trials(tmp_path):
    interrupt = Interrupt()

    async def interrupt_soon(_):
        await anyio.sleep(20)
        interrupt.request()

    how = {"alongside": interrupt_soon, "run": {"interrupt": interrupt}}
    result = campaign(tmp_path, loops(llm=False), pool=slow_to_compile(3000, device_s=1), **how)
    (first,) = result.tasks
    assert (first.status, first.winner.baseline, first.winner.audit) == ("interrupted", "eager", None)
    assert result.elapsed_s < 50 and (tmp_path / "double/best_operator.py").exists()

    (second,) = campaign(tmp_path, loops(llm=False), pool=slow_to_compile(30), trials=first.trials.total).tasks
    assert (second.trials, second.winner.baseline) == (first.trials, "compile")
    assert second.info.strongest == "compile"


def test_a_slow_kernel_is_not_audited_and_the_strongest_baseline_is_exported(tmp_path):
    winner, audited, text = finish(tmp_path, [kernel(1.5)], {"compile": 1.1})
    assert (winner.trial, winner.origin, winner.baseline, audited) == (None, "baseline", "compile", ["compile"])
    assert (winner.latency_ms, winner.speedup["strongest"]) == (1.1, 1 / 1.1)
    assert "1.1 ms a call: 0.91x torch.compile" in text
    assert "torch.compile" in text
    assert "LATENCY_MS" not in text


def test_a_kernel_must_beat_the_baselines_of_its_own_audit(tmp_path):
    outrun = Measurement(0.8, baselines_ms={"eager": 0.7, "compile": 0.9})
    winner, _, text = finish(tmp_path, [kernel(0.8)], {0.8: outrun, "eager": replace(outrun, latency_ms=0.7)})
    assert (winner.origin, winner.baseline, winner.latency_ms) == ("baseline", "eager", 0.7)
    assert "LATENCY_MS" not in text


@pytest.mark.parametrize("outcome", [2.5, WRONG])
def test_a_baseline_whose_file_is_slow_or_wrong_gives_way_to_the_original(tmp_path, outcome):
    winner, audited, text = finish(tmp_path, [], {"compile": outcome})
    assert (winner.baseline, winner.latency_ms, audited) == ("eager", 2.0, ["compile", "eager"])
    assert "torch.compile(" not in text
    assert finish(tmp_path, []) == (winner, [], text)


@pytest.mark.parametrize("doubt", ["disturbed", "provisional"])
def test_a_doubtful_audit_is_made_again_at_the_end(tmp_path, doubt):
    outcomes = iter([Measurement(0.2, baselines_ms={"eager": 1.0}, **{doubt: True}), 0.5])

    async def strategy(study):
        await study.attempt("only", Given(kernel(0.5)))
        await anyio.sleep(90)

    (task,) = campaign(tmp_path, strategy, pool=workers(audit=lambda task, text: next(outcomes))).tasks
    assert (task.winner.trial, task.winner.latency_ms, task.winner.standing) == (1, 0.5, "faster")


def test_a_short_search_that_is_ahead_of_its_baselines_spends_no_time_on_an_early_audit(tmp_path):
    audited = []

    async def strategy(study):
        await study.attempt("first", Given(kernel(0.6)))
        await anyio.sleep(30)
        await study.attempt("second", Given(kernel(0.5)))

    def audit(task, text):
        audited.append(stated_latency(task, text))
        return audited[-1]

    campaign(tmp_path, strategy, pool=workers(audit=audit, compiled_ms={"compile": 0.9}, compiled_s=5), time_limit=45)
    assert audited == [0.5]


def test_a_disappointing_audit_brings_in_the_next_structure(tmp_path):
    sources = [kernel(0.3), kernel(0.3, block=32), kernel(0.5, variant=1), kernel(0.6, variant=2)]
    winner, audited, _ = finish(tmp_path, sources, {0.3: 0.9})
    assert (winner.trial, audited) == (3, [0.3, 0.5])


def test_lucky_timings_of_an_earlier_run_hide_no_later_gain(tmp_path):
    audits = {0.1: 0.8, 0.2: 0.9}
    assert finish(tmp_path, [kernel(0.1), kernel(0.2, variant=1)], audits)[0].latency_ms == 0.8
    winner, audited, _ = finish(tmp_path, [kernel(0.5, variant=2)], audits)
    assert (winner.latency_ms, audited) == (0.5, [0.5])


def test_a_structure_that_fails_twice_is_given_up(tmp_path):
    sources = [*(kernel(0.1, block=block) for block in (8, 16, 32, 64)), kernel(0.5, variant=1)]
    winner, audited, text = finish(tmp_path, sources, {0.1: WRONG})
    assert (winner.trial, audited, stated_latency(None, text)) == (5, [0.1, 0.1, 0.5], 0.5)
    with read_campaign(tmp_path) as reader:
        assert [trial.number for trial in reader.task("double").top(9)] == [5]
        assert WRONG.detail in reader.task("double").record().notes[0]

    async def another_variant(study):
        await study.attempt("again", Given(kernel(0.1, block=4)))
        assert study.best.number == 5

    campaign(tmp_path, another_variant)


def test_a_resume_audits_nothing_twice_and_restores_the_file(tmp_path):
    first, _, text = finish(tmp_path, [kernel(0.5)])
    (tmp_path / "double/best_operator.py").unlink()
    assert finish(tmp_path, []) == (first, [], text)


def test_a_winner_is_audited_again_under_another_triton(tmp_path):
    finish(tmp_path, [kernel(0.5)])
    upgraded = (replace(workers().devices[0], triton_version="9.9"),)
    winner, audited, text = finish(tmp_path, [], {0.5: WRONG}, devices=upgraded)
    assert (winner.origin, audited) == ("baseline", [0.5, "compile"])
    assert "LATENCY_MS" not in text


def test_the_file_is_usable_from_the_start_and_improves_during_a_long_run(tmp_path):
    texts = []

    async def look(scope):
        for pause_s in (1, 200):
            await anyio.sleep(pause_s)
            texts.append((tmp_path / "double/best_operator.py").read_text())
        scope.cancel()

    campaign(tmp_path, loops(), pool=workers(device_s=3), alongside=look, time_limit=0)
    assert "class ModelNew" in texts[0]
    assert "LATENCY_MS" not in texts[0]
    assert stated_latency(None, texts[1]) < 1


def test_running_out_of_memory_beside_the_search_discredits_nothing(tmp_path):
    outcomes = iter([Failure(Reason.OUT_OF_MEMORY, "")])

    async def strategy(study):
        await study.attempt("only", Given(kernel(0.5)))
        await anyio.sleep(90)

    (task,) = campaign(tmp_path, strategy, pool=workers(audit=lambda task, text: next(outcomes, 0.5))).tasks
    assert (task.winner.trial, list(outcomes)) == (1, [])


def test_a_profile_is_taken_once_and_its_flame_graph_is_saved(tmp_path):
    taken = []

    def profile(task, source):
        taken.append(source)
        return Profile("perf", ({"name": "double", "time_ms": 2.0},), flame_graph="<svg/>")

    async def strategy(study):
        trial = await study.attempt("only", Given(kernel(2)))
        assert (await study.profile(trial)).kernels == ({"name": "double", "time_ms": 2.0},)

    for _ in range(2):
        campaign(tmp_path, strategy, pool=workers(profile=profile))
    assert taken == [kernel(2)]
    assert (tmp_path / "double/flame_graph.svg").read_text() == "<svg/>"


@pytest.mark.parametrize(
    ("settings", "latency_ms", "held"),
    [
        ({"backward": True}, 0.8, "kernels"),  # no file can replay a whole step
        ({"backward": True}, 1.2, "compile"),
        ({"max_memory": "200"}, 1.2, "compile"),
        ({"max_memory": "150"}, 1.2, "kernels"),
        ({"max_memory": "150"}, 2.4, "eager"),
        ({"max_memory": "150"}, None, "eager"),
        ({"max_memory": "60%"}, 2.4, "kernels"),
        ({"max_memory": "60%"}, None, "compile"),
    ],
)
def test_kernels_must_beat_the_best_baseline_that_a_file_may_hold(tmp_path, settings, latency_ms, held):
    times = BASELINES | ({"compile_graph": 0.5} if "backward" in settings else {})

    def audit(task, text):
        own = stated_latency(task, text) or times["compile" if "torch.compile(" in text else "eager"]
        return Measurement(own, baselines_ms=times, peak_bytes=50, baselines_bytes={"eager": 100, "compile": 200})

    async def strategy(study):
        if latency_ms:
            await study.attempt("given/0", Given(kernel(latency_ms)))

    pool = workers(audit=audit, baselines_ms=times)
    (task,) = campaign(tmp_path, strategy, pool=pool, tasks=[replace(make_task(), **settings)]).tasks
    assert ("kernels" if task.winner.trial else task.winner.baseline) == held
    is_warned = any("--max-memory" in note for note in task.notes)
    assert is_warned == (latency_ms is None and settings["max_memory"] == "60%")


@pytest.mark.parametrize(
    ("latency_ms", "peak", "wins"),
    [(0.507, 80, True), (0.51, 80, False), (0.503, 94, True), (0.507, 94, False), (0.501, 99, False)],
)
def test_a_leaner_trial_wins_if_its_memory_is_worth_its_time(tmp_path, latency_ms, peak, wins):
    def judge(task, text):
        own = stated_latency(task, text)
        return Measurement(own, baselines_ms=BASELINES, peak_bytes=100 if own == 0.5 else peak)

    async def strategy(study):
        for number, each in enumerate((0.5, latency_ms)):
            await study.attempt(f"given/{number}", Given(kernel(each)))

    pool = workers(judge=judge, baselines_ms=BASELINES)
    (task,) = campaign(tmp_path, strategy, pool=pool, tasks=[replace(make_task(), backward=True)]).tasks
    assert task.winner.latency_ms == (latency_ms if wins else 0.5)

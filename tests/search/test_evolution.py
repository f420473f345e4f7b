import itertools
from collections import Counter

import pytest

from kopt.engine.llm.prompts import ROLES
from kopt.engine.search.strategies import session
from kopt.records import Seed
from tests.engine.fakes import FakeProposer, campaign, kernel, workers
from tests.search.harness import Script, Workers, code, run, scripted, tune
from tests.search.landscape import Landscape, source_of

METHODS = ["hill", "ga", "de"]
SMALL = {"population": 8, "generations": 3}


def improving():
    scores = (1.02**step for step in itertools.count())
    return lambda request, key: next(scores)


def prompts_of(script):
    return [request.system + request.prompt for key, request in script.requests.items() if key.startswith("child/")]


@pytest.mark.parametrize("name", METHODS)
def test_numeric_evolution_runs_its_generations(tmp_path, name):
    landscape = Landscape({"mm": 1.0})
    search = {"population": 10, "generations": 4, "patience": 4}
    outcome = tune(tmp_path, landscape, [source_of(["mm"])], name, search=search)
    # A child that does not fit the device is no trial, and those bred beside it have already counted it.
    sizes = Counter(trial.generation for trial in outcome.trials)
    assert sizes.total() == 41 and sizes == pytest.approx({0: 1, 1: 10, 2: 10, 3: 10, 4: 10}, abs=2)
    assert len(outcome.made_by(f"knobs:{name}")) > 20
    assert outcome.best.score > 2 * outcome.trials[0].score
    assert tune(tmp_path, landscape, [source_of(["mm"])], name, search=search).trials == outcome.trials


def test_evolution_stops_when_it_converges(tmp_path):
    pool = Workers(seeds=[Seed("compiler", source_of(["mm"]))], judge=lambda task, source: 1.0)
    outcome = run(tmp_path, "de", pool, search={"population": 5, "patience": 2})
    assert 12 <= len(outcome.trials) <= 12 + 5


@pytest.mark.parametrize(("name", "parents"), [("hill", 1), ("ga", 2), ("de", 3)])
def test_written_evolution_shows_the_model_its_parents(tmp_path, name, parents):
    outcome = scripted(tmp_path, name, Script(otherwise=improving()), search=SMALL, concurrency=1)
    assert len(outcome.trials) == 24
    assert len(outcome.trials[-1].parents) == parents
    assert outcome.trials[-1].generation == 3


@pytest.mark.slow
def test_knob_trials_count_toward_neither_generations_nor_convergence(tmp_path):
    script = Script(otherwise=improving(), latency_s=20)
    seeds = [Seed("compiler", source_of(["mm"]) + "LATENCY_MS = 0.01\n")]
    outcome = scripted(
        tmp_path, "de", script, seeds=seeds, kind="both", search={**SMALL, "generations": 1}, concurrency=8
    )
    assert len(outcome.made_by("llm:")) == 8
    assert sum(trial.elapsed_s < 20 for trial in outcome.made_by("knobs:")) > 150  # of 200 that the device can time


@pytest.mark.slow
@pytest.mark.parametrize("name", ["de", "auto"])
def test_the_model_is_kept_busy(tmp_path, name):
    script = Script(otherwise=improving(), latency_s=10)
    scripted(
        tmp_path, name, script, concurrency=4, time_limit=50, kind="both", search={"tune_trials": 1, "population": 50}
    )
    assert len(script.answered) >= 4 * 5


def test_roles_and_advice_reach_the_prompts(tmp_path):
    script = Script(otherwise=improving())
    search = {**SMALL, "roles": {"cache": "You think of caches.", "vector": ""}}
    scripted(tmp_path, "hill", script, search=search, concurrency=1)
    text = "".join(prompts_of(script))
    assert "You think of caches." in text
    assert ROLES["tiling"].instruction in text
    assert ROLES["vector"].instruction not in text
    assert "Bound by memory. Fuse the two passes." in prompts_of(script)[-1]


def test_without_maco_there_are_no_roles_and_no_advice(tmp_path):
    script = Script(otherwise=improving())
    scripted(tmp_path, "hill", script, search={**SMALL, "maco": False}, concurrency=1)
    assert len(prompts_of(script)) == len(script.requests) == 24
    assert not any(role.instruction in prompt for role in ROLES.values() for prompt in prompts_of(script))


@pytest.mark.slow
def test_auto_mixes_every_kind_of_operator(tmp_path):
    script = Script({"seed/1": 0.5, "seed/2": 1.0}, otherwise=lambda request, key: 1 + len(script.asked) // 20 / 10)
    outcome = scripted(tmp_path, "auto", script, trials=70, concurrency=1)
    origins = {trial.origin.removeprefix("llm:") for trial in outcome.trials}
    assert origins >= {"seed", "rescue", "de", "ga", "edit", "rewrite", "grid_and_parallel"}
    assert [trial.key for trial in outcome.made_by("llm:rescue")] == ["rescue/1"]


def test_auto_does_not_rescue_a_single_operator(tmp_path):
    outcome = scripted(tmp_path, "auto", Script(otherwise=0.5), ops={"matmul": 1}, trials=16, concurrency=1)
    assert not outcome.made_by("llm:rescue")


@pytest.mark.slow
def test_auto_favours_the_model_and_the_operator_that_pay(tmp_path):
    scores = improving()

    def reply(request, key):
        return scores(request, key) if request.model == "a/good" and "Rewrite the candidate" in request.prompt else 0.5

    script = Script(otherwise=reply, llms=("a/poor", "a/good"))
    late = scripted(tmp_path, "auto", script, trials=90, concurrency=1).trials[50:]
    assert sum(trial.model == "a/good" for trial in late) > 30
    assert sum(trial.origin == "llm:rewrite" for trial in late) > 20


def test_auto_stops_when_the_model_has_nothing_new(tmp_path):
    outcome = scripted(tmp_path, "auto", Script(otherwise=code(2, 1)), search={"population": 8}, concurrency=1)
    assert len(outcome.trials) < 60


def test_a_resume_keeps_structures_that_knob_variants_outrank(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "_RESTORED", 4)
    options = {"seeds": [Seed("compiler", kernel(0.1))], "kind": "both", "concurrency": 1}
    first = scripted(tmp_path, "ga", Script(otherwise=improving()), trials=16, **options)
    written = {trial.number for trial in first.made_by("llm:")}
    assert sum(trial.score == 10 for trial in first.trials) > 4
    second = scripted(tmp_path, "ga", Script(otherwise=0.5), trials=19, **options | {"kind": "llm"})
    assert any(written & set(trial.parents) for trial in second.trials[16:])


def test_auto_goes_on_with_knobs_when_the_keys_run_out(tmp_path):
    seeds = [Seed("compiler", kernel(0.5))]
    outcome = scripted(tmp_path, "auto", Script(otherwise=1, lasts=3), seeds=seeds, kind="both", trials=20)
    assert len(outcome.trials) == 20
    assert len(outcome.made_by("llm:")) <= 3


@pytest.mark.slow
def test_replies_that_outrun_their_tuning_leave_no_growing_backlog(tmp_path):
    in_flight = []
    run = {"on_progress": lambda progress: in_flight.append(progress.tasks[0].in_flight)}
    options = {
        "pool": workers(device_s=1),
        "proposer": FakeProposer(0.1, lambda request, name: code(1, name.replace("/", "_"))),
    }
    campaign(tmp_path, concurrency=2, time_limit=0, trials=250, run=run, **options)
    assert 10 < max(in_flight) < 40

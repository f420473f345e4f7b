from dataclasses import replace

import pytest

from kopt.engine.llm import prompts
from kopt.records import Failure, Profile, Reason
from tests.llm.samples import CANDIDATE, CPU, INFO, OPERATOR, REFERENCE, TASK, network, trial

CONTEXT = prompts.Context(TASK, INFO)
PROFILE = Profile("ncu", ({"name": "relu", "time_ms": 0.9, "lts__t_sector_hit_rate.pct": 41.5},))
FAILED = trial(failure=Failure(Reason.WRONG_VALUES, "the error is 0.3"), measurement=None, score=0.0)
REQUESTS = {
    "seed": lambda context: prompts.seed(context, 2),
    "repair": lambda context: prompts.repair(context, FAILED),
    "edit": lambda context: prompts.mutate(context, trial()),
    "rewrite": lambda context: prompts.mutate(context, trial(), rewrite=True),
    "crossover": lambda context: prompts.crossover(context, trial(), trial()),
    "differential": lambda context: prompts.differential(context, trial(), trial(), trial()),
    "analysis": lambda context: prompts.rescue_analysis(context, trial(), PROFILE),
    "rescue": lambda context: prompts.rescue_rewrite(context, trial(), prompts.Analysis(plan="Fuse.")),
    "advice": lambda context: prompts.advice(context, trial(), PROFILE),
    **{name: lambda context, name=name: prompts.stage(context, trial(), name, PROFILE) for name in prompts.STAGES},
}


@pytest.mark.parametrize("make", REQUESTS.values(), ids=REQUESTS)
def test_every_prompt_holds_the_whole_reference_and_starts_alike(make):
    request = make(replace(CONTEXT, role=prompts.ROLES["tiling"], advice="Fuse more.", llm="openai/a"))
    first = prompts.seed(CONTEXT)
    stable = first.prompt.split("\n---\n")[0]
    assert REFERENCE in stable
    assert "Returns: output: float32[64, 100]" in stable
    assert request.prompt.startswith(stable)
    assert (request.system, request.model) == (first.system, "openai/a")
    assert len(request.system + request.prompt) - len(REFERENCE + CANDIDATE) < 4 * 2000


def test_each_kind_of_request_asks_for_something_else():
    asked = [make(CONTEXT).prompt for make in REQUESTS.values()] + [prompts.seed(CONTEXT, n).prompt for n in (1, 3, 4)]
    assert len(set(asked)) == len(asked)


def test_differential_evolution_shows_all_three_with_their_times():
    sources = [CANDIDATE.replace("* 2", f"* {factor}") for factor in (3, 4, 5)]
    parents = [trial(source, latency_ms=time) for source, time in zip(sources, (4.0, 0.5, 8.0), strict=True)]
    prompt = prompts.differential(CONTEXT, *parents).prompt
    marks = ["`target` (4 ms", sources[0], "`best` (0.5 ms, 4.00x", sources[1], "`random` (8 ms", sources[2]]
    assert sorted(marks, key=prompt.index) == marks


def test_the_rules_follow_the_device_the_triton_and_the_tolerance():
    def system(**changes):
        return prompts.seed(prompts.Context(TASK, replace(INFO, **changes))).system

    assert "tf32x3" in system() and "WILL FAIL" in system() and "132 multiprocessors" in system()
    assert "WILL FAIL" not in system(tolerance=1.5e-3)
    assert "CPU backend" in system(device=CPU) and "TF32" not in system(device=CPU)
    assert "Do not use `tl.make_block_ptr`" in system(device=replace(CPU, triton_version="3.9.0"))
    assert "Do not use `tl.make_block_ptr`" not in system()
    assert "running ones" in system() and "running ones" not in system(mode="eval")


def test_an_operator_is_asked_for_by_its_entry_and_shown_once():
    request = prompts.mutate(prompts.Context(OPERATOR, INFO), trial(OPERATOR.source))
    assert "defines `run`" in request.system and "ModelNew" not in request.system
    assert request.prompt.count("def relu(") == 1


def test_counters_failures_roles_advice_and_examples_reach_the_prompt():
    tried = trial(f"# Idea: two passes\n{CANDIDATE}", number=3, latency_ms=5.0, model="openai/a", parents=(1,))
    context = replace(
        CONTEXT,
        role=prompts.Role("poet", "Rhyme {{ 7 * 7 }}."),
        advice="Fuse more.",
        examples=("def worked_example(): pass",),
        history=(replace(FAILED, number=2), tried),
    )
    prompt = prompts.mutate(context, trial(), rewrite=True, profile=PROFILE).prompt
    wanted = [
        "L2 hits % 41.5",
        "wrong_values: the error is 0.3",
        "two passes (5 ms)",
        "Rhyme {{ 7 * 7 }}.",
        "Fuse more.",
    ]
    assert [text for text in [*wanted, "worked_example"] if text not in prompt] == []


def test_a_repaired_failure_and_a_slower_ancestor_are_not_held_against_their_ideas():
    repaired = trial(f"# Idea: panels\n{CANDIDATE}", number=2, latency_ms=5.0, model="openai/a", parents=(1,))
    best = trial(number=4, parents=(3,))
    assert "Already" not in prompts.mutate(replace(CONTEXT, history=(FAILED, repaired)), best).prompt


def test_a_call_that_is_mostly_host_time_is_pointed_out():
    assert "only 15% of the call" in prompts.advice(CONTEXT, trial(latency_ms=6.0), PROFILE).prompt
    assert "of the call. The rest" not in prompts.advice(CONTEXT, trial(latency_ms=1.0), PROFILE).prompt


def test_a_large_candidate_shows_only_its_hot_kernels():
    parent = trial(network(), kernels=[(f"step{n}", 100.0 if n == 57 else n / 100) for n in range(80)])
    request = prompts.mutate(CONTEXT, parent)
    for part in ("def step57(", "def step79(", "def twice(", "STEP57_KNOBS =", "step57[(1,)](x", "only the top-level"):
        assert part in request.prompt
    assert "def step1(" not in request.prompt
    assert len(request.prompt) < len(network()) / 4


def test_the_short_prompt_keeps_the_reference_and_the_hottest_kernel():
    parent = trial(network(20), kernels=[(f"step{n}", n) for n in range(20)])
    request = prompts.mutate(CONTEXT, parent)
    assert network(20) in request.prompt
    assert "def step19(" in request.short_prompt and REFERENCE in request.short_prompt
    assert len(request.short_prompt) < len(request.prompt) / 2


def test_the_repair_of_a_large_candidate_shows_what_was_changed():
    broken = network().replace("def step70(x,", "def step70(y,")
    failed = replace(FAILED, candidate=trial(broken).candidate)
    assert "def step70(y," in prompts.repair(CONTEXT, failed, trial(network())).prompt


def test_a_retry_says_what_was_wrong():
    request = prompts.seed(CONTEXT)
    again = prompts.retry(request, Failure(Reason.NO_CODE, "There was only prose."))
    assert again.prompt.startswith(request.prompt) and "There was only prose." in again.prompt


@pytest.mark.parametrize(
    "text",
    [
        '{"bottleneck": "launches", "method": "persist", "plan": "loop inside", "expected_speedup": 3.5}',
        '<think>{"plan": "no"}</think>So:\n```json\n{"Bottleneck": "launches", "optimization_method": "persist",\n'
        '"modification_plan": "loop inside", "expected speedup": "3.5-5x"}\n```',
        "{'bottleneck': 'launches', 'method': 'persist', 'plan': 'loop inside', 'expected_speedup': 3.5,}",
        '{"analysis": {"bottleneck": "launches", "method": "persist", "plan": "loop inside", "speedup": 3.5}}',
    ],
)
def test_an_analysis_is_read_as_models_write_it(text):
    assert prompts.parse_analysis(text) == prompts.Analysis("launches", "persist", "loop inside", 3.5)


def test_prose_stands_in_for_json():
    assert prompts.parse_analysis("Just fuse it.") == prompts.Analysis(plan="Just fuse it.")
    assert prompts.parse_advice("Little compute here: it is memory-bound.").bound == "memory"
    assert (
        str(prompts.parse_advice('{"bound": "launch overhead", "advice": ["Fuse."]}')) == "Bound by launches. - Fuse."
    )

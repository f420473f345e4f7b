"""What prompts say about the model and the device, and what an LLM's class is given."""

import re
from dataclasses import replace

import pytest
import torch

from kopt.api import live
from kopt.engine.llm import prompts
from kopt.engine.llm.replies import with_replay, with_weight_cache
from kopt.judge.reference import description
from kopt.records import Briefing, HotRegion, Range, TensorSpec, Workload
from kopt.records.conditions import Conditions
from tests.engine.fakes import kernel
from tests.llm.samples import CANDIDATE, GPU, INFO, REFERENCE, TASK, trial
from tests.search import harness

PREPARING = CANDIDATE.replace("    def forward", "    def prepare_weights(self):\n        pass\n\n    def forward")


def halved(x):
    """A docstring."""
    return x / 2  # the mark of a helper


class Foreign(torch.nn.Module):
    def forward(self, x):
        return self.inner(x)

    def inner(self, x):
        return halved(x)

    def unused(self):
        raise NotImplementedError


def seed_prompt(task=TASK, briefing=None, **changes):
    return prompts.seed(prompts.Context(task, replace(INFO, **changes), briefing=briefing or Briefing()))


def test_foreign_layers_are_quoted_once_with_what_they_call():
    model = torch.nn.Sequential(Foreign(), torch.nn.ReLU(), Foreign())
    layers = description.layers_of(model)
    assert description.hides_layers(model) and not description.hides_layers(model[1])
    assert layers.count("the mark of a helper") == 1 and "# Foreign.inner" in layers and "ReLU()" in layers
    assert "unused" not in layers and "A docstring" not in layers


def test_the_examples_values_are_summed_up():
    given = (torch.tensor([-1.5, 3.0]), torch.tensor([1, 1, 1, 0])), {"ids": torch.tensor([4, 900]), "flag": True}
    assert description.values_of(*given) == {"args[0]": "-1.5 to 3", "args[1]": "75% ones", "kwargs['ids']": "4 to 900"}


def test_a_hidden_model_is_shown_in_the_stable_part_and_within_bounds():
    regions = [
        HotRegion(f"region_{n}", f"def region_{n}():\n    return " + "x" * 9000, share=0.5**n) for n in range(1, 9)
    ]
    briefing = Briefing(
        hides_layers=True,
        graph="\n\n".join(each.code for each in regions),
        layers="\n\n".join(["# Net()", *(f"# Layer{n}.forward\n{'x' * 900}" for n in range(50))]),
        baseline="compile_graph",
        kernels=tuple((f"kernel_{n}", 6, 1 / n) for n in range(1, 100)),
        regions=tuple(regions),
    )
    described = replace(TASK, source="# a long description\n" * 1500 + REFERENCE)
    context = prompts.Context(described, INFO, briefing=briefing)
    first, other = prompts.seed(context), prompts.region(context, regions[0], None)
    stable = first.prompt.split("\n---\n")[0]
    for text in (
        regions[1].code,
        "region_8 is left out",
        "Layer0.forward",
        "1 ms, 6x kernel_1",
        "87 others",
        REFERENCE,
    ):
        assert text in stable
    assert other.prompt.startswith(stable) and other.prompt.count("def region_1(") == 1
    assert len(first.prompt) < 27_000 and len(first.short_prompt) < 9_000
    assert "def region_1(" not in seed_prompt(briefing=replace(briefing, hides_layers=False)).prompt


def test_the_code_that_loads_a_live_module_is_left_out():
    task = replace(TASK, source=live.TASK.format(folder="saved-1", description="# Net()") + live.EXAMPLES)
    prompt = seed_prompt(task, Briefing(hides_layers=True, layers="# Layer.forward")).prompt
    assert "`Model()` takes no arguments" in prompt and not re.search("import |saved", prompt)


def test_repeated_weights_come_once():
    state = [TensorSpec(f"layers.{n}.{name}", "float16", (4,), (1,)) for n in range(30) for name in ("a.0.w", "b")]
    state += [TensorSpec(f"weight_{n}", "float16", (8,), (1,)) for n in range(1, 40, 3)]
    wanted = "layers.{0..29}.a.0.w: float16[4]; layers.{0..29}.b: float16[4]; weight_{1,4..37}: float16[8]\n"
    assert wanted in seed_prompt(state=tuple(state)).prompt


@pytest.mark.parametrize(
    ("arch", "said", "unsaid"),
    [
        ("sm_90", ["227 KiB", "wgmma", "TensorDescriptor", "launch_pdl", "WILL FAIL", "inline_asm"], []),
        ("sm_89", ["99 KiB", "float8", "launch_cooperative_grid"], ["TensorDescriptor", "launch_pdl"]),
        ("sm_75", ["48 KiB", "tensor cores idle"], ["WILL FAIL", "tf32x3"]),
    ],
)
def test_what_is_allowed_follows_the_gpu(arch, said, unsaid):
    system = seed_prompt(device=replace(GPU, arch=arch)).system
    assert [text for text in (*said, *unsaid) if text in system] == said
    assert "at most 2.0e-04 times" in system


def test_training_is_offered_no_cache_and_no_replay():
    training = replace(TASK, backward=True)
    assert not re.search("prepare_weights|replayed from a CUDA graph, and|Scratch", seed_prompt(training).system)
    assert with_weight_cache(PREPARING, training, INFO) == PREPARING and with_replay(PREPARING, training, INFO) is None


def test_a_candidate_is_shown_without_its_copy_of_the_reference():
    prompt = prompts.mutate(prompts.Context(TASK, INFO), trial(f"{REFERENCE}\n\n{CANDIDATE}")).prompt
    assert prompt.count("class Model(") == 1 and "def relu(" in prompt


def test_a_class_is_decorated_once_and_told_what_calls_write():
    info = replace(INFO, mode="eval", conditions=Conditions(written=("args[0]",)))
    assert with_weight_cache(CANDIDATE, TASK, info) == CANDIDATE
    cached = with_weight_cache(PREPARING, TASK, info)
    assert "@managed(written=('args[0]',))\nclass ModelNew" in cached == with_weight_cache(cached, TASK, info)
    replayed = with_replay(cached, TASK, info)
    assert replayed == cached.replace("@managed(", '@managed(replay="eval", ')
    assert (
        with_replay(replayed, TASK, info) is None
        and with_replay(cached, TASK, replace(info, baselines_ms={"eager": 1, "compile_graph": 1})) == replayed
        and with_replay(cached, TASK, replace(info, baselines_ms={"eager": 1})) is None
    )


@pytest.mark.parametrize("line", ["self.scratch = x", "self.kept[len(x)] = x", "RELU_KNOBS[len(x)] = x", "global N"])
def test_over_ranges_a_class_that_keeps_buffers_by_itself_is_not_replayed(line):
    ranged = replace(INFO, workload=Workload(ranges=(Range("n", 1, 9),)))
    keeping = CANDIDATE.replace("        return out", f"        {line}\n        return out")
    assert with_replay(keeping, TASK, ranged) is None
    assert with_replay(keeping, TASK, INFO) and with_replay(CANDIDATE, TASK, ranged)


@pytest.mark.parametrize(("factor", "origin"), [(0.5, "llm:seed+graph"), (2.0, "llm:seed")])
def test_the_replayed_form_is_a_trial_and_the_faster_form_goes_on(tmp_path, factor, origin):
    def judge(task, source):
        return harness.judge(task, source) * (factor if "replay=" in source else 1)

    pool = harness.Workers(judge=judge, baselines_ms={"eager": 1.0, "graph": 0.9})
    script = harness.Script({"seed/1": f"```python\n{kernel(0.4)}```"})
    outcome = harness.run(tmp_path, "analysis", pool, script, kind="llm", model=script.llms)
    first_stage = next(each for each in outcome.trials if "grid_and_parallel" in each.key)
    assert outcome.trial("seed/1/graph").parents == (1,)
    assert outcome.trials[first_stage.parents[0] - 1].origin == origin

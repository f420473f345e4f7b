"""A large model is cut into regions, an LLM is asked for each, and the answers are spliced together."""

import itertools
import json
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest
import torch

from kopt.cli import execute
from kopt.config.llm import LLMSettings
from kopt.config.search import SearchSettings
from kopt.engine.interfaces import Proposal
from kopt.engine.llm import prompts
from kopt.engine.llm.prompts import breakdown
from kopt.engine.llm.prompts.folding import folded
from kopt.engine.llm.replies import read_candidate, with_replay
from kopt.engine.search import strategies
from kopt.engine.search.knobs import space_of
from kopt.engine.search.operators import Breeding
from kopt.engine.search.strategies import hot_regions
from kopt.export.bundles import winner_alone
from kopt.judge.candidate.anatomy import instructions_in
from kopt.records import Briefing, Failure, HotRegion, Reason, Reply, Seed, Task
from kopt.records.briefing import GENERATED
from kopt.records.sweep import Anatomy, KernelTime
from kopt.runtime import Replay
from kopt.source.regions import graft, is_written, regions_in, transplant, written_code
from kopt.synth.context import Context
from kopt.synth.regions.frame import Frame
from tests.engine.fakes import FakeProposer, campaign, make_task
from tests.llm.layered import GATE, MIXER, SOURCE, fenced
from tests.llm.samples import CANDIDATE, GPU, INFO, trial
from tests.search import harness
from tests.synth.helpers import build, graphs_of, load

TASK = Task("layered", "layered.py", SOURCE)
RANGES = f"{SOURCE}\n\ndef get_input_sets():\n    return [[torch.randn(n, 16), torch.rand(n) < 0.8] for n in (9, 70)]\n"
STEPS = """left = x
        for step in range(12):
            right = self.right(self.left(left)) + x[step]"""
CACHED = """\
import torch
import torch.nn as nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.out = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(6, 8))

    def forward(self, x, place):
        self.keys.index_copy_(0, place, self.key(x))
        scores = (x @ self.keys.T + torch.arange(6) * 0.1).softmax(-1)
        for _ in range(6):
            scores = torch.tanh(scores) + 0.1
        return x + self.out(scores @ self.keys), scores


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x, place):
        kept = []
        for layer in self.layers:
            x, scores = layer(x, place)
            kept.append(scores.T)
        return x, kept, place


def get_inputs():
    return [torch.randn(1, 8), torch.randint(6, (1,))]


def get_init_inputs():
    return []
"""


def frame_of(source):
    graphs = graphs_of(source, training=False)
    return Frame(graphs, source, Context.of(graphs[0].device))


@pytest.fixture(scope="module")
def briefing():
    frame = frame_of(SOURCE)
    shares = {"region_mixer": 0.6, "region_gate": 0.39, "region": 0.01}
    kinds = {kind.name: kind for kind in frame.kinds}
    regions = [HotRegion(name, kinds[name].code, len(kinds[name].pieces), share) for name, share in shares.items()]
    return Briefing(graph=frame.listing(), regions=tuple(regions), frame=frame.plain_source())


def answered(frame, region, code):
    return read_candidate(Reply(fenced(code), "m"), TASK, frame, region)


@torch.no_grad()
def assert_same(source, candidate, *calls):
    model, fast = build(source, training=False), build(candidate, "ModelNew", training=False)
    for inputs in calls:
        weights = {name: torch.randn_like(each) / 8 for name, each in model.state_dict().items()}
        for each in (model, fast):
            each.load_state_dict(weights)
        torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(fast.state_dict(), model.state_dict())
    assert fast._kopt_guard.fast_calls == len(calls)


def test_layers_are_cut_at_their_halves_and_the_shared_mask_comes_apart(briefing):
    assert {each.name: each.uses for each in briefing.regions} == {"region_mixer": 3, "region_gate": 3, "region": 1}
    assert briefing.graph.count("def region_mixer(") == 1 and briefing.graph.count("= region_mixer(") == 3
    assert "# float32[2048, 32]" in briefing.graph
    assert "sqrt" not in briefing.graph and "full([], 2.0" in briefing.graph


def test_a_small_model_is_one_piece():
    assert not frame_of(SOURCE.replace("for _ in range(3))", "for _ in range(1))")).is_large


def test_a_loop_over_time_stays_in_one_region_and_is_shown_by_a_few_of_its_steps():
    stepping = SOURCE.replace("left, right = self.left(x), self.right(x)\n        for _ in range(4):", STEPS)
    kinds = {kind.name: kind for kind in frame_of(stepping).kinds}
    assert {kind.code.count(".sin(") for kind in kinds.values()} == {0, 12}
    region = HotRegion("region_mixer", kinds["region_mixer"].code)
    prompt = prompts.region(prompts.Context(TASK, INFO), region, None).prompt.partition("In plain PyTorch")[2]
    assert 3 <= prompt.count(".sin(") <= 4 and re.search(r"\.\.\. [89] more steps", prompt)


@pytest.mark.parametrize("numbers", ["0.5 0.25 0.17 0.9 0.3 0.1 0.7", "2 4 8 16 32 64 128"])
def test_steps_whose_numbers_could_not_be_guessed_are_all_shown(numbers):
    code = "\n".join(f"x_{place + 1} = x_{place} * {number}" for place, number in enumerate(numbers.split()))
    assert folded(code) == code


def test_a_frame_updates_caches_and_returns_what_every_layer_adds():
    frame = frame_of(CACHED)
    assert max(len(kind.pieces) for kind in frame.kinds) >= 3
    assert_same(CACHED, frame.plain_source(), *(load(CACHED).get_inputs() for _ in range(2)))


def test_answers_that_use_the_same_names_are_spliced_over_a_range_of_sizes():
    frame = frame_of(RANGES)
    mixer, gate = (HotRegion(kind.name, kind.code) for kind in frame.kinds[1:])
    one, other = answered(frame.plain_source(), mixer, MIXER), answered(frame.plain_source(), gate, GATE)
    both = graft(one, other, gate)
    assert is_written(both, mixer) and is_written(both, gate) and not is_written(one, gate)
    assert {knob.id for knob in space_of(both).knobs} >= {"FUSED.ROWS", "FUSED_2.BLOCK"}
    assert_same(RANGES, both, *([torch.randn(n, 16), torch.rand(n) < 0.8] for n in (9, 41)))


def test_a_later_answer_may_be_one_kernel_and_what_it_replaces_is_dropped(briefing):
    mixer, gate, _ = briefing.regions
    both = answered(answered(briefing.frame, gate, GATE), mixer, MIXER)
    assert "def fused_2(both" in prompts.region(prompts.Context(TASK, INFO), mixer, trial(both)).prompt
    kernel = MIXER[MIXER.index("@triton") : MIXER.index("def prepare")].replace("def fused(", "def fused_2(")
    edited = answered(both, mixer, kernel.replace("+ 0.5", "+ 0.50001"))
    assert "0.50001" in edited and edited.count("@triton.jit") == 2 and "FUSED_2_CHOICES" in edited
    undone = graft(edited, briefing.frame, mixer)
    assert undone.count("@triton.jit") == 1 and "FUSED_2" not in undone
    assert "def fused(hidden" in written_code(undone) and "region_mixer" not in written_code(undone)


def test_a_frame_that_launches_its_kernels_one_by_one_is_also_tried_replayed(briefing):
    on_gpu = briefing.frame.replace('    device="cpu",\n', '    device="cpu",\n    launch=launch_directly,\n')
    replayed = with_replay(on_gpu, TASK, INFO)
    assert load(replayed).kopt_Replay is Replay and "replay=kopt_Replay," in replayed and "launch=" not in replayed
    assert with_replay(replayed, TASK, INFO) is with_replay(briefing.frame, TASK, INFO) is None


def test_an_answer_for_something_else_is_refused_and_a_whole_file_stands(briefing):
    mixer = briefing.regions[0]
    assert answered(briefing.frame, mixer, GATE).reason == Reason.INTERFACE
    assert answered(briefing.frame, mixer, CANDIDATE).strip() == CANDIDATE.strip()


def test_a_stored_region_fits_a_model_of_another_depth_size_and_naming(briefing):
    stored = winner_alone(answered(briefing.frame, briefing.regions[0], MIXER), TASK)
    [donor] = [each for each in regions_in(stored) if each.code]
    other = SOURCE.replace("mixer", "blend").replace("layers", "stack").replace("(3))", "(4))").replace("2048", "70")
    frame = frame_of(other).plain_source()
    [region] = [each for each in regions_in(frame) if each.form == donor.form]
    candidate = transplant(frame, region, donor)
    assert region.name == "region_blend" and "def fused(" in candidate
    assert_same(other, candidate, load(other).get_inputs())
    assert donor.form not in frame_of(SOURCE.replace("torch.sin", "torch.cos")).plain_source()


class Describing(harness.Workers):
    """Each region's code saves what its `SAVES` says."""

    def __init__(self, briefing):
        super().__init__(judge=self.latency)
        self.briefing, self.briefings = briefing, 0

    @staticmethod
    def latency(task, source):
        if "BROKEN" in source:
            return Failure(Reason.WRONG_VALUES, "off by a mile")
        saved = [float(line.partition("SAVES = ")[2]) for line in source.splitlines() if "SAVES = " in line]
        return 1.0 - sum(saved)

    @asynccontextmanager
    async def open(self, task, *, seeds=True):
        async def briefing():
            self.briefings += 1
            return self.briefing

        async def region_seed():
            line = "def region(device, weights, prepared, present):\n"
            frame = self.briefing.frame.replace(line, f'{line}    """{GENERATED}"""\n    SAVES = 0.1\n')
            return Seed("compiler+regions", frame)

        async with super().open(task, seeds=seeds) as evaluator:
            evaluator.briefing, evaluator.region_seed = briefing, region_seed
            yield evaluator


def saving(code, ms):
    return fenced(code.replace("*sizes):\n", f"*sizes):\n    SAVES = {ms}\n"))


def test_winners_are_spliced_with_each_other_and_with_generated_code_until_no_region_gains(briefing, tmp_path):
    replies = {
        "region_mixer/1": saving(MIXER, 0.2),
        "region_mixer/2": saving(MIXER, 0.3),
        "region_gate/1": saving(GATE, "BROKEN"),
        "region_gate/1/repair/0": saving(GATE, 0.15),
    }
    asked = {}

    def respond(request, name):
        asked[key := name.removeprefix("double/region/")] = request.prompt
        return replies.get(key) or saving(MIXER if "mixer" in key else GATE, len(asked) / 1000)

    pool, options = Describing(briefing), {"tasks": [make_task(source=SOURCE)], "model": ("fake/model",)}
    outcome = harness.run(
        tmp_path, "regions", pool, FakeProposer(respond=respond), {"tune_trials": 0, "stall_trials": 1}, **options
    )
    assert outcome.best.measurement.latency_ms == pytest.approx(1 - 0.3 - 0.15 - 0.1)
    assert "off by a mile" in asked["region_gate/1/repair/0"] and "BROKEN" in asked["region_gate/1/repair/0"]
    assert "SAVES = 0.2" in asked["region_mixer/2"] and "def fused" not in asked["region_mixer/1"]
    assert len(asked) == len(replies) + 2 * 3  # after three answers that gain nothing, a region is left alone

    again = FakeProposer(respond=respond)
    harness.run(tmp_path, "regions", pool, again, {"tune_trials": 0, "stall_trials": 1}, **options)
    assert (again.asked, pool.briefings) == ([], 1)


@pytest.mark.slow
def test_answers_that_win_only_after_their_tuning_are_merged(briefing, tmp_path, monkeypatch):
    async def tuned(session, trial):
        await anyio.sleep(100)
        proposal = Proposal("knobs", (trial,), trial.candidate.source.replace("SAVES = -0.05", "SAVES = 0.3"))
        variant = await session.attempt(f"knobs/{trial.number}", Breeding(False, lambda *_: proposal))
        return max(trial, variant, key=lambda each: each.score)

    def respond(request, name):
        code = MIXER if "mixer" in name else GATE
        return {"1": saving(code, 0.1), "2": saving(code, -0.05).replace("SAVES", "new = SAVES")}.get(name[-1], "{}")

    monkeypatch.setattr(hot_regions, "first_tuning", tuned)
    options = {"tasks": [make_task(source=SOURCE)], "model": ("fake/model",), "kind": "llm", "time_limit": 0}
    pool, search = Describing(briefing), {"patience": 2, "repairs": 0}
    outcome = harness.run(tmp_path, "regions", pool, FakeProposer(respond=respond), search, **options)
    assert outcome.best.measurement.latency_ms == pytest.approx(1 - 0.3 - 0.3) and "/merge/" in outcome.best.key


@pytest.mark.parametrize("kind", ["llm", "both"])
def test_a_quiet_mailbox_still_gets_the_prompts_that_follow_from_its_replies(briefing, tmp_path, kind):
    (box := tmp_path / "box").mkdir()
    pool = Describing(replace(briefing, regions=briefing.regions[:2]))
    options = {"tasks": [make_task(source=SOURCE)], "model": (f"mailbox/{box}",), "kind": kind, "time_limit": 0}
    options |= {"llm": LLMSettings(deadline_s=0.1), "search": SearchSettings(tune_trials=0, stall_trials=1)}

    def asked_after(name, reply):
        (box / f"double.region.region_mixer.{name}.reply.md").write_text(reply)
        campaign(tmp_path / "out", strategies.get("regions"), pool=pool, **options)
        return {path.name.removeprefix("double.region.region_")[:-10]: path for path in box.glob("*.prompt.md")}

    assert set(asked_after("1", saving(MIXER, "BROKEN"))) == {"gate.1", "mixer.1", "mixer.1.repair.0"}
    prompt = asked_after("1.repair.0", saving(MIXER, -0.2))["mixer.2"].read_text()
    assert "SAVES = -0.2" in prompt and ("yet to beat generated kernels" in prompt) == (kind == "both")


def test_a_later_prompt_times_each_step_of_its_region_and_every_region(briefing, tmp_path):
    made = Anatomy(512, 4, 162, 3, 100 * 1024, 32_000_000, {"16-byte loads": 8}, {"wgmma m64n64k16": 4})
    steps = [KernelTime("fused", "region_mixer", 0.09, 3, anatomy=made), KernelTime("", "region_mixer", 0.06, 3, "bmm")]
    pool, proposer = Describing(briefing), FakeProposer(respond=lambda _, name: saving(MIXER, 0.2))
    pool.kernel_times = lambda task, source: ((*steps, KernelTime("other", "region_gate", 0.5)),)
    options = {"tasks": [make_task(source=SOURCE)], "model": ("fake/model",), "kind": "llm"}
    harness.run(tmp_path, "regions", pool, proposer, {"patience": 1, "repairs": 0}, **options)
    prompt = next(tmp_path.rglob("region-region_mixer-2.prompt.md")).read_text()
    assert "`region_mixer` 0.15 ms, `region_gate` 0.5 ms" in prompt and "`other`" not in prompt
    assert "`fused`: 3 x 30 us, 512 programs, given 32 MB" in prompt and "PyTorch's `bmm`: 3 x 20 us" in prompt

    [on_gpu, _] = breakdown.steps_of(steps, "region_mixer", GPU)
    assert "3 spilled, 100 KiB shared: a multiprocessor holds 2 at once" in on_gpu and "loops: 4 wgmma" in on_gpu


def test_instructions_are_counted_by_kind_inside_and_outside_loops():
    ptx = """
	.reg .b32 	%r<9>;
	@%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];
	@%p2 bra 	$L__BB0_3;
$L__BB0_2:                              // =>This Inner Loop Header: Depth=1
	ld.global.L1::evict_last.b16 { %rs1 }, [ %rd2 + 0 ];
	wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {%r5,%r6}, %rd3, %rd4, %p3, 1, 1, 0, 1;
	@!%p4 bra 	$L__BB0_2;
$L__BB0_3:
	st.global.v2.b32 [ %rd5 + 0 ], { %r5, %r6 };
	ret;
"""
    assert instructions_in(ptx) == (
        {"instructions": 4, "16-byte loads": 1, "8-byte stores": 1},
        {"instructions": 3, "2-byte loads": 1, "wgmma m64n128k16": 1},
    )


@pytest.mark.slow
def test_a_run_with_no_key_takes_the_regions_that_pay_from_the_library(briefing, tmp_path):
    replies = {"region_mixer/1": saving(MIXER, 0.2), "region_gate/1": saving(GATE, 0.15)}
    proposer = FakeProposer(respond=lambda _, name: replies.get(name.removeprefix("double/region/"), "{}"))
    search = {"tune_trials": 0, "stall_trials": 1, "patience": 1, "repairs": 0}
    options = {"search": search, "library": str(tmp_path / "library")}
    pool = Describing(briefing)
    harness.run(
        tmp_path / "one", "regions", pool, proposer, tasks=[make_task(source=SOURCE)], model=("fake/model",), **options
    )

    deeper = SOURCE.replace("(3))", "(4))")
    pool = Describing(replace(briefing, frame=frame_of(deeper).plain_source()))
    outcome = harness.run(tmp_path / "other", "auto", pool, tasks=[make_task(source=deeper)], trials=6, **options)
    recalled = outcome.made_by("library:region")
    assert [each.measurement.latency_ms for each in recalled] == pytest.approx([0.7, 0.55])
    assert "layers.3.mixer" in recalled[-1].candidate.source and pool.briefings == 0


def test_auto_asks_for_the_regions_before_it_fills_its_window(briefing, tmp_path):
    proposer = FakeProposer()
    options = {"tasks": [make_task(source=SOURCE)], "model": ("fake/model",), "kind": "llm"}
    harness.run(tmp_path, "auto", Describing(briefing), proposer, trials=6, concurrency=3, **options)
    assert proposer.asked[:2] == ["double/region/region_mixer/1", "double/region/region_gate/1"]


@pytest.mark.slow
def test_real_workers_describe_cut_and_splice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layered.py").write_text(SOURCE)
    (box := tmp_path / "box").mkdir()
    for name, code in {"mixer": MIXER, "gate": GATE}.items():
        (box / f"layered.region.region_{name}.1.reply.md").write_text(fenced(code))
    # Under load, the mask may seem worth asking for. With a patience of 2, a second prompt follows even a slow answer.
    for region, number in itertools.product(("region_mixer", "region_gate", "region"), (1, 2, 3)):
        if not (reply := box / f"layered.region.{region}.{number}.reply.md").exists():
            reply.write_text("{}")
    asking = ["--model=mailbox/box", "--proposer=llm", "--strategy=regions", "--time-limit=0", "--concurrency=2"]
    once = ["--set=search.patience=2", "--set=search.repairs=0", "--set=max_autotune=false", "--set=threads=1"]
    assert execute(["run", "layered.py", "--out=out", "--json", "--device=cpu", *asking, *once]) == 0
    capsys.readouterr()
    report = json.loads((tmp_path / "out/layered/optimization_report.json").read_text())
    assert report["trials"]["accepted"] == 3  # both answers, and their splice
    assert "args[1]: " in (box / "layered.region.region_gate.1.prompt.md").read_text().partition("example's values")[2]
    assert re.search(r"`fused\w*`: 3 x .* programs", (box / "layered.region.region_gate.2.prompt.md").read_text())


@pytest.mark.slow
def test_recipes_and_the_compiler_fill_every_region():
    source, _ = frame_of(RANGES).compiled_source()
    assert source.count(GENERATED) == 3
    assert_same(RANGES, source, *([torch.randn(n, 16), torch.rand(n) < 0.8] for n in (9, 41)))

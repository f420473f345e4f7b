"""Whole tasks, as the planner meets them."""

import copy
import itertools
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import kopt
from kopt.export.runtime.flatten import leaves_by_path
from kopt.hw import cpu
from kopt.judge.task import tasks
from kopt.records import Seed, Task
from kopt.synth.codegen.assemble import Draft, seed_source
from kopt.synth.codegen.program import Program
from kopt.synth.graph.capture import NotCapturable
from kopt.synth.graph.ir import reads_data
from kopt.synth.planner import PLANS, Planner
from kopt.synth.tracing import trace_task
from tests.recipes.snippets import context_for
from tests.synth.helpers import assert_close
from tests.synth.modules import ranged, task

REAL_TASKS = sorted(Path(kopt.__file__).parents[1].glob("benchmarks/tasks/*.py"))
SMALL = "vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4"
PADDED = "torch.randint(50, shape), (torch.arange(shape[1]) < torch.randint(1, shape[1] + 1, (shape[0], 1))).long()"
BATCHES = [(1, 2), (5, 40), (3, 9)]
CACHE = """
import transformers


def cache(batch, length):
    made = transformers.DynamicCache()
    for layer in range(2):
        made.update(torch.randn(batch, 2, length, 8), torch.randn(batch, 2, length, 8), layer)
    return made
"""


@pytest.fixture
def load(tmp_path):
    cpu.activate()
    return lambda source: tasks.load(Task("task", str(tmp_path / "task.py"), source, mode="eval"), torch.device("cpu"))


def no_turn():
    raise AssertionError("it asked for the device")


def plain_seed(loaded, turn=no_turn):
    program = Program(loaded.task.source)
    return seed_source([Draft.plain(graph, program) for graph in trace_task(loaded, turn)])


def assert_right_at_the_corners(loaded, seed, tolerance=1e-5):
    """Its results, and what it does to its arguments."""
    reference, candidate = loaded.reference(), loaded.candidate(seed)()
    ranges = loaded.workload.ranges
    for corner in itertools.product(*((each.low, each.high) for each in ranges)):
        args, kwargs = loaded.inputs(0, {each.name: size for each, size in zip(ranges, corner, strict=True)})
        twins = copy.deepcopy(args)
        with torch.no_grad():
            got, wanted = (candidate(*twins, **kwargs), twins), (reference(*args, **kwargs), args)
        assert_close(leaves_by_path(got), leaves_by_path(wanted), tolerance)
    assert kopt.stats(candidate).reasons == {}


def transformer(config, shapes=BATCHES, inputs=PADDED, signature="x, mask", more=""):
    init = f"self.net = transformers.AutoModel.from_config(transformers.{config})"
    forward = f"return self.net(x, attention_mask=mask{more})"
    return ranged(forward, shapes, inputs, init=init, signature=signature, header=CACHE)


@pytest.mark.slow
@pytest.mark.parametrize("path", REAL_TASKS, ids=lambda path: path.stem)
def test_the_real_tasks_are_traced_with_no_weights_and_no_turn_on_the_device(path, load):
    if "torchvision" in path.read_text():
        pytest.importorskip("torchvision")
    [graph] = trace_task(load(path.read_text()), no_turn)
    assert any(map(reads_data, graph.nodes)) == (path.stem == "experts")


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        transformer(f"LlamaConfig({SMALL}, num_key_value_heads=2)"),
        transformer(f"MixtralConfig({SMALL}, num_key_value_heads=2, num_local_experts=4, use_cache=False)"),
        transformer(
            f"LlamaConfig({SMALL}, num_key_value_heads=2)",
            [(1, 1), (4, 30), (2, 7)],
            "torch.randint(50, (shape[0], 1)), torch.ones(shape[0], shape[1] + 1).long(), cache(*shape)",
            "x, mask, past",
            ", past_key_values=past",
        ),
    ],
    ids=["a new cache", "experts", "a cache that grows"],
)
def test_transformers_take_masks_and_caches_and_give_their_output_classes(source, load):
    loaded = load(source)
    assert_right_at_the_corners(loaded, plain_seed(loaded))


@pytest.mark.slow
def test_the_first_seeds_of_an_encoder_are_right_throughout_its_ranges(load):
    loaded = load(transformer(f"BertConfig({SMALL})"))
    seeds = [next((seed for seed in Planner(loaded, plan, no_turn).seeds() if seed.source), None) for plan in PLANS]
    assert seeds[-1].origin == "compiler"
    for seed in filter(None, seeds):
        assert_right_at_the_corners(loaded, seed.source)


def test_a_seed_that_leaves_the_matmuls_to_the_compiler_is_ranked_with_the_compilers(load, monkeypatch):
    source = Path(kopt.__file__).parents[1].joinpath("benchmarks/tasks/bert_padded.py").read_text()
    planner = Planner(load(source.replace("num_hidden_layers=6", "num_hidden_layers=1")), "recipes", nullcontext)
    planner.context = context_for("sm_90", 132)
    monkeypatch.setattr(planner, "_compiled", lambda variant, _, rank: [Seed(variant.origin(), "", rank=rank)])
    monkeypatch.setattr(planner, "_offer_plain", lambda origin, _, rank: [Seed(origin, "", rank=rank)])
    families = {seed.origin: seed.family for seed in planner.seeds()}
    assert families["recipe:layers"] == "recipe:layers"
    assert families["recipe:reductions+compiler"] == "compiler"


def test_a_constructor_that_reads_its_weights_gets_real_ones(load):
    loaded = load(task("return x * self.scale", init="self.scale = torch.rand(3).sum().item()"))
    assert_right_at_the_corners(loaded, plain_seed(loaded, nullcontext))


def test_arguments_are_changed_as_the_module_changes_them(load):
    forward = "state['steps'].append(x * 2)\nstate['count'] += 1\nstate['last'] = state.pop('old')\nreturn state, x + 1"
    inputs = "torch.randn(3), {'steps': [torch.ones(3)], 'count': 4, 'old': torch.ones(2)}"
    loaded = load(task(forward, inputs, signature="x, state"))
    assert_right_at_the_corners(loaded, plain_seed(loaded))


def test_autocast_is_followed_into_the_operators_that_it_passes_over(load):
    forward = """
    with torch.autocast("cpu", torch.bfloat16):
        y, z = self.fc(x), torch.inner(x, x)
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return y, z, self.fc(y.float())
    """
    loaded = load(task(forward, init="self.fc = nn.Linear(37, 37)"))
    assert_right_at_the_corners(loaded, plain_seed(loaded))


@pytest.mark.parametrize(
    ("longer_way", "is_shortcut"),
    [
        ("if not (mask == 1).all():\n    h = h * mask", True),
        ("if 0 in mask:\n    h = h.masked_fill(mask == 0, -1)", True),
        ("if (torch.arange(4) > 1).any():\n    h = h * mask", True),
        ("if not mask.all():\n    h = h * mask * 1.001", False),
        ("if not mask[0].all():\n    h = h * mask", False),
        ("if (x > 100).any():\n    h = h.clamp(max=50)", False),
    ],
)
def test_a_look_at_the_data_is_passed_only_if_it_just_spares_work(longer_way, is_shortcut, load):
    loaded = load(task(f"h = x.sin()\n{longer_way}\nreturn h", PADDED.replace("shape", "(5, 9)"), signature="x, mask"))
    if is_shortcut:
        assert_right_at_the_corners(loaded, plain_seed(loaded, nullcontext))
    else:
        with pytest.raises(NotCapturable):
            trace_task(loaded, nullcontext)

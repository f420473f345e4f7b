import ast
import copy
import random
from contextlib import nullcontext

import pytest
import torch

from kopt.hw import cpu
from kopt.judge.task import tasks
from kopt.records import Task
from kopt.synth.context import Context
from kopt.synth.graph.ir import value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.specs import dense_spec
from kopt.synth.inductor import lift
from kopt.synth.inductor.blocks import set_blocks
from kopt.synth.inductor.kernel import Axis, Kernel
from kopt.synth.planner import PLANS, Planner
from kopt.synth.recipes import Recipe
from kopt.synth.rewriting import rewrite
from tests.recipes import manual_example
from tests.synth.helpers import assert_agrees, assert_close, build, graph_of, load, seed_of
from tests.synth.modules import CONVOLUTION_BLOCK, TASKS, ranged, task

QUICK = ("changed input", "names of ours in the task")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def device(request):
    chosen = getattr(request, "param", "cpu")
    if chosen == "cpu":
        cpu.activate()
    return chosen


@pytest.fixture
def seeds(device, tmp_path):
    def of(source, plan="compiler", **terms):
        loaded = tasks.load(
            Task("task", str(tmp_path / "task.py"), source, **terms), torch.empty(0, device=device).device
        )
        return loaded, Planner(loaded, plan, nullcontext).seeds()

    return of


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in TASKS]
)
def test_lifted_seeds_repeat_the_module(name, device):
    seed, _ = seed_of(TASKS[name], [], device, compiled=True)
    assert_agrees(seed, device, tolerance=1e-5 if device == "cpu" else 2e-3)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_kernels_that_differ_only_in_their_size_keep_their_own_grids(device):
    """Sizes that every block divides need no mask, and so appear nowhere in the code."""
    forward = "return ((x @ y).tanh() @ z).tanh()"
    seed, _ = seed_of(
        task(forward, "torch.randn(1024, 64) / 8, torch.randn(64, 64), torch.randn(64, 256) / 8", signature="x, y, z"),
        [],
        device,
        compiled=True,
    )
    assert_agrees(seed, device)


def test_a_seed_is_plain_triton_and_torch(device):
    seed, _ = seed_of(CONVOLUTION_BLOCK, [], compiled=True, channels_last=True)
    imports = [node for node in ast.walk(ast.parse(seed)) if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert roots <= {"torch", "triton", "typing", "collections", "kopt"}
    assert "@triton.jit" in seed
    assert not any(word in seed for word in ("_inductor", "torch.compile", "triton_helpers"))
    assert_agrees(seed)


@pytest.mark.parametrize("shape", [(3, 50), pytest.param((4096, 2), marks=pytest.mark.slow)])
def test_every_allowed_block_size_is_right(shape, device):
    source = task("return (x - x.mean(1, keepdim=True)).exp()", inputs=f"torch.randn{shape}")
    lifted = lift(graph_of(source), source)
    for pick in (min, max, random.Random(0).choice):
        for kernel in lifted.kernels:
            kernel.knobs = {knob: pick(allowed) for knob, allowed in kernel.choices.items()}
        assert_agrees(lifted.draft.source())


def test_blocks_respect_dropped_masks_and_the_limit_of_the_grid():
    axes = {"y": Axis(5 * 65535, "YBLOCK"), "x": Axis(96, "XBLOCK", masked=False)}
    kernel = Kernel("k", "pointwise", None, axes, "Grid2D", [], suggested=[{"XBLOCK": 64, "YBLOCK": 1, "num_warps": 4}])
    set_blocks(kernel, torch.device("cuda"))
    assert (max(kernel.choices["XBLOCK"]), min(kernel.choices["YBLOCK"])) == (32, 8)
    assert kernel.knobs == {"XBLOCK": 32, "YBLOCK": 8, "num_warps": 4}


@pytest.mark.parametrize("results", [1, 2])
def test_a_launcher_gets_its_strides_and_updates_its_buffer_among_compiled_kernels(results, device):
    source = task(
        "y = x.sin().t()\nself.total.add_(y.sum())\nreturn y.tanh() + 1",
        init="self.register_buffer('total', torch.ones(()))",
    )
    launcher = Launcher(
        "tally",
        "def tally(tensors, total):\n"
        "    assert tensors[0].stride() == (1, 37)\n"
        "    total += tensors[0].sum()\n"
        f"    return tuple(tensors[0].tanh().contiguous() for _ in range({results}))\n",
    )
    graph = graph_of(source)
    tanh, update = next(graph.find(torch.ops.aten.tanh)), next(graph.find(torch.ops.aten.add_))
    with graph.before(tanh):
        layouts = [dense_spec(value(tanh).shape, torch.float32)] * results
        launch = graph.launch(launcher, [tanh.args[0]], update.args[0], returns=layouts, mutates=[1])
        graph.replace(tanh, graph.item(launch, results - 1), absorbed=[update])
    assert_agrees(lift(graph, source).draft.source())


@pytest.mark.parametrize(
    ("forward", "reason"),
    [("return x @ x.t()", "no Triton kernel"), ("return x if x.sum() > 0 else -x", "cannot be traced")],
)
def test_where_the_compiler_gives_nothing_a_note_says_so(forward, reason, seeds):
    (seed,) = seeds(task(forward))[1]
    assert seed.source is None
    assert reason in seed.note


def test_submodules_get_kernels_where_the_whole_cannot_be_traced(seeds):
    source = task(
        "for layer in self.layers:\n    x = layer(x if x.sum() > 0 else -x)\nreturn x",
        init="self.layers = nn.ModuleList(nn.Sequential(nn.Linear(37, 37), nn.ReLU(), nn.Tanh()) for _ in range(2))",
    )
    note, seed = seeds(source)[1]
    assert "cannot be traced whole" in note.note
    assert seed.source.count("= Computation(") == 1
    reference, candidate = build(source), copy.deepcopy(build(seed.source, "ModelNew"))
    assert list(candidate.state_dict()) == list(reference.state_dict())
    for layer in candidate.layers:
        layer[2].forward = None
    with torch.no_grad():
        for x in (torch.rand(5, 37), -torch.rand(5, 37)):
            assert_close(candidate(x), reference(x))


def test_half_precision_is_used_where_allowed_and_the_result_keeps_its_dtype(seeds):
    loaded, found = seeds(task("return self.fc(x).relu()", init="self.fc = nn.Linear(37, 9)"), precision="bf16")
    source = next(found).source
    args, _ = loaded.inputs(0)
    with torch.no_grad():
        assert_close(loaded.candidate(source)()(*args), loaded.reference()(*args), tolerance=2e-2)
    assert "torch.bfloat16" in source


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_all_plans_give_right_seeds_under_distinct_origins(seeds, device):
    found = [seed for plan in PLANS for seed in seeds(CONVOLUTION_BLOCK, plan)[1]]
    origins = [seed.origin for seed in found]
    assert len(set(origins)) == len(origins)
    assert {"compiler", "compiler+channels_last"} <= {origin.removesuffix("+graph") for origin in origins}
    assert ("compiler+graph" in origins) == (device == "cuda")
    for seed in found:
        assert seed.source, seed.note
        assert_agrees(seed.source, device, tolerance=1e-5 if device == "cpu" else 2e-3)


def test_the_recipe_in_the_manual_works_among_compiled_kernels(device):
    source = task("g, u = x[:, :36].sin().chunk(2, 1); return (g.relu() * u).cos()")
    graph = graph_of(source)
    rewritten = rewrite(graph, [Recipe("gate", manual_example.rewrite)], Context(graph.device))
    assert rewritten.applied == ("gate",)
    assert_agrees(lift(rewritten.graph, source).draft.source())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("shapes", [[(3, 8)], [(1, 8), (9, 8)]], ids=["fixed", "free"])
def test_repeated_layers_are_compiled_once_and_keep_their_own_weights_and_buffers(shapes, device):
    def lifted_with(depth):
        forward = """
        for layer in self.layers:
            h = layer[1](F.silu(layer[0](F.layer_norm(x, [8]))) * x.sum(1, keepdim=True).cos())
            layer.total.add_(h.sum(0))
            x = x + layer[2](h * layer.total.tanh())
        return x
        """
        init = f"""
        widths = [(8, 12), (12, 6), (6, 8)]
        self.layers = nn.ModuleList(nn.Sequential(*(nn.Linear(*each) for each in widths)) for _ in range({depth}))
        for layer in self.layers:
            layer.register_buffer("total", torch.zeros(6))
        """
        source = ranged(forward, shapes, init=init)
        return lift(graph_of(source, device), source, share_layers=True)

    shallow, deep = lifted_with(7), lifted_with(36)
    assert shallow.shares_layers and len(shallow.kernels) == len(deep.kernels)
    assert deep.draft.source().count("def layer") == 1
    assert deep.draft.source().count("torch.addmm") + deep.draft.source().count("torch.mm") <= 6
    assert_agrees(deep.draft.source(), device, tolerance=1e-4)


def test_a_kernel_says_what_it_fuses_and_is_compiled_once_for_all_sizes(device):
    source = ranged("return F.layer_norm(x.sin(), [8]).relu()", [(1, 8), (16, 8), (7, 8), (32, 8)])
    lifted = lift(graph_of(source), source)
    [kernel] = lifted.kernels
    assert (kernel.name, ast.get_docstring(kernel.function)) == (
        "fused_layer_norm_sin_relu",
        "Fuses sin, layer_norm, relu.",
    )
    seed = load(lifted.draft.source())
    model = seed.ModelNew()
    with torch.no_grad():
        for [x] in seed.get_input_sets():
            assert_close(model(x), seed.Model()(x))
    [(binaries, *_)] = getattr(seed, kernel.name).device_caches.values()
    assert len(binaries) == 1

"""Whatever is changed after the search, each call gives what the original gives now."""

import copy
import random
import subprocess
import sys

import pytest
import torch

import kopt
from kopt.export.operator_file import render
from kopt.export.runtime.gpu_weight_cache import _kopt_sample_weights
from kopt.judge.reference.conditions import conditions_of
from kopt.records import Device, Measurement, Task, TaskInfo, TensorSpec
from kopt.synth.codegen.assemble import Draft
from kopt.synth.graph.hoisting import hoist
from tests.front.exports import import_file
from tests.runtime.changing import SETTINGS, TASK, UPDATES
from tests.synth.helpers import graph_of
from tests.synth.modules import task

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")
INPUTS = "\n\ndef get_inputs():\n    return [torch.randn(4, 8)]\n\n\ndef get_init_inputs():\n    return []\n"

# It has every setting built in, and keeps copies of the weights that it makes anew only when they are loaded.
FREE_FORM = """

class ModelNew(Model):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(lambda module, keys: vars(module).pop("copies", None) and None)

    def forward(self, x):
        if "copies" not in vars(self):
            self.copies = {path: self.mask if path == "mask" else self.state_dict()[path].clone() for path in WEIGHTS}
            self.copies = {path: each.contiguous() for path, each in self.copies.items()}
        return compute(x.device, self.copies, prepare(x.device, self.copies), x)[0]
"""


def exported(folder, source, device="cpu", free_form=False, written=()):
    """The file of a seed of plain torch calls, in which each weight goes through `prepare`."""
    graph = graph_of(source, device, training=False)
    for node in graph.nodes:
        if node.meta.get("kind") == "state" and node.users and graph.is_weight(node):
            with graph.before(next(each for each in graph.nodes if each.op != "placeholder")):
                copied = graph.once(graph.call(torch.ops.aten.clone.default, node))
            node.replace_all_uses_with(copied, lambda user, copied=copied: user is not copied)
    hoist(graph)
    seed = Draft.plain(graph, source).source(replayed=device == "cuda" and not free_form)
    seed = seed.partition("\n\nFORWARD = ")[0] + FREE_FORM if free_form else seed
    (folder / "task.py").write_text(source)
    original = import_file(folder / "task.py")
    with torch.device(device), torch.no_grad():
        inputs = original.get_inputs()
        conditions = conditions_of(original.Model().eval(), lambda: (copy.deepcopy(inputs), {}), written)
    specs = [
        TensorSpec(f"args[{place}]", str(each.dtype)[6:], tuple(each.shape), each.stride())
        for place, each in enumerate(inputs)
    ]
    info = TaskInfo(Device(device, ""), {"eager": 1.0}, tuple(specs), mode="eval", conditions=conditions)
    audit = Measurement(0.5, 0.01, 0.0, baselines_ms=info.baselines_ms, modes=("eval",))
    (folder / "best_operator.py").write_text(render(Task("task", str(folder / "task.py"), source), info, seed, audit))
    return import_file(folder / "best_operator.py")


KINDS = [
    ("cpu", False),
    ("cpu", True),
    *(pytest.param(("cuda", each), marks=pytest.mark.gpu) for each in (False, True)),
]


@pytest.fixture(scope="module", params=KINDS, ids=lambda kind: f"{kind[0]}-{'twin' if kind[1] else 'seed'}")
def file(request, tmp_path_factory):
    kopt.hw.cpu.activate()
    source = (TASK + INPUTS).replace("offsets.to(x.device)", "offsets.to(x.device, non_blocking=True)")
    file = exported(tmp_path_factory.mktemp("changes"), source, *request.param)
    file.DEVICE = request.param[0]
    return file


def is_fast(file, model):
    """Also checks that the result is the original's."""
    x, before = torch.randn(4, 8, device=file.DEVICE), kopt.stats(model).fast_calls
    torch.testing.assert_close(model(x), file.Model.forward(model, x), rtol=1e-4, atol=1e-4)
    return kopt.stats(model).fast_calls > before


def built(file):
    return file.ModelNew().to(file.DEVICE)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_runs_the_original_until_it_is_undone(file, name):
    model = built(file)
    for _ in ("before the first call", "after it"):
        undo = SETTINGS[name](file, model)
        try:
            assert not is_fast(file, model)
        finally:
            undo()
        assert is_fast(file, model)


@pytest.mark.parametrize("name", UPDATES)
def test_the_fast_path_follows_an_update(file, name):
    model = built(file)
    assert is_fast(file, model)
    for _ in range(2):
        UPDATES[name](model)
        assert [is_fast(file, model), is_fast(file, model)] == [True, True]


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_gives_the_originals_results(file, seed):
    rng, model, undoing, fast = random.Random(seed), built(file), [], 0
    try:
        for _ in range(40):
            choice = rng.random()
            if choice < 0.25 and len(undoing) < 2:
                name = rng.choice([name for name in SETTINGS if name not in dict(undoing)])
                undoing.append((name, SETTINGS[name](file, model)))
            elif choice < 0.6 and undoing:
                undoing.pop()[1]()
            elif choice > 0.95 and not undoing:
                model = copy.deepcopy(model)
            elif not {"a parametrization", "a layer's mode"} & dict(undoing).keys():
                rng.choice(list(UPDATES.values()))(model)
            with rng.choice([torch.no_grad, torch.inference_mode])():
                was_fast = is_fast(file, model)
            assert was_fast == (not undoing)
            fast += was_fast
    finally:
        for _, undo in reversed(undoing):
            undo()
    assert fast > 5


def test_each_reason_is_counted_and_warns_once(file):
    model, x = built(file), torch.randn(4, 8, device=file.DEVICE)
    with pytest.warns(UserWarning, match="^ModelNew runs its original code") as caught:
        for _ in range(2):
            model(x), model(x[:2])
            model.config.inner.temperature *= -1
            model(x)
            model.config.inner.temperature *= -1
    assert ["float32[2, 8]" in str(caught[0].message), "in: temperature;" in str(caught[1].message)] == [True] * 2
    assert (len(caught), kopt.stats(model)) == (2, kopt.Stats(2, 4, {"shape": 2, "settings": 2}))


def test_frozen_weights_are_not_sampled_but_counted_updates_are_still_followed(file):
    model, x = built(file), torch.randn(4, 8, device=file.DEVICE)
    model.frozen_weights = True
    before = model(x)
    model.head[0].weight.data.add_(1)
    torch.testing.assert_close(model(x), before)
    model.head[0].weight.add_(1)
    assert is_fast(file, model)


def test_a_module_that_was_built_in_inference_mode_is_served(file):
    with torch.inference_mode():
        model = built(file)
        assert is_fast(file, model)
        model.head[0].weight.add_(1)
        assert is_fast(file, model)


def test_the_gpus_checksum_sees_a_change_to_a_small_weight_or_to_the_whole_of_a_large_one(device):
    weights = [torch.randn(size, device=device).bfloat16() for size in (1, 37, 2048, 2049, 100_003)]
    table = torch.tensor([(each.data_ptr(), each.nbytes) for each in weights], device=device)

    def marks():
        found = torch.zeros(len(weights), dtype=torch.int32, device=device)
        _kopt_sample_weights[(len(weights),)](table, found)
        return found

    for changed, weight in enumerate(weights):
        for place in 0, -1:
            before = marks()
            weight[place] += 1
            assert (marks() != before).nonzero().tolist() == [[changed]]


def test_inputs_that_overlap_where_forward_writes_run_the_original(tmp_path):
    source = task(
        "x.mul_(2)\nself.total += x\nreturn (x + y + self.total).tanh()",
        inputs="torch.randn(4, 16)[:, :8], torch.randn(4, 16)[:, 8:]",
        init="self.register_buffer('total', torch.zeros(4, 16)[:, :8])",
        signature="x, y",
    )
    file = exported(tmp_path, source)
    calls = {
        "the same": lambda m, both: (both[:, :8], both[:, :8]),
        "shifted": lambda m, both: (both[:, :8], both[:, 4:12]),
        "the module's own": lambda m, both: (both[:, :8], m.total),
        "side by side": lambda m, both: (both[:, :8], both[:, 8:]),
    }
    for name, call in calls.items():
        new, old, both = file.ModelNew().eval(), file.Model().eval(), torch.randn(4, 16)
        torch.testing.assert_close(new(*call(new, both.clone())), old(*call(old, both)))
        assert kopt.stats(new).reasons == ({} if name == "side by side" else {"overlap": 1})


def test_inputs_that_were_verified_as_one_tensor_must_be_one(tmp_path):
    file = exported(tmp_path, task("return (x - 2 * y).tanh()", inputs="*[torch.randn(4, 8)] * 2", signature="x, y"))
    model, (x, y) = file.ModelNew().eval(), torch.randn(2, 4, 8)
    torch.testing.assert_close([model(x, x), model(x, y)], [(-x).tanh(), (x - 2 * y).tanh()])
    assert kopt.stats(model) == kopt.Stats(1, 1, {"arguments": 1})


LAYER = (
    "import torch\nGAIN = 2\nclass Block(torch.nn.Module):\n    def forward(self, x):\n        return x.tanh() * GAIN\n"
)
EDITS = {
    "a comment": (lambda text: text.replace("    def", "    # a note\n\n    def"), True),
    "the code": (lambda text: text.replace("tanh", "sigmoid"), False),
    "a constant": (lambda text: text.replace("= 2", "= 3"), False),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_notices_that_a_package_which_it_imports_was_edited(tmp_path, monkeypatch, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "edited_layers", raising=False)
    (tmp_path / "edited_layers.py").write_text(LAYER)
    exported(tmp_path, "import torch\nfrom edited_layers import Block\nclass Model(Block): pass" + INPUTS)
    change, stays_fast = EDITS[edit]
    (tmp_path / "edited_layers.py").write_text(change(LAYER))
    del sys.modules["edited_layers"]
    file = import_file(tmp_path / "best_operator.py")
    file.DEVICE = "cpu"
    assert is_fast(file, file.ModelNew().eval()) == stays_fast


def test_a_simple_tasks_file_holds_only_the_guard_that_it_needs(tmp_path):
    exported(tmp_path, task("return (x * self.weight).tanh()", init="self.weight = nn.Parameter(torch.ones(37))"))
    text = (tmp_path / "best_operator.py").read_text()
    unneeded = [
        "flatten(",
        "Twin",
        "Replay",
        "_DeepSettings",
        "_Survey",
        "_DropoutGuard",
        "Ranges",
        "Stream",
        "overlap",
    ]
    assert [word for word in unneeded if word in text] == []
    assert "kopt.runtime" not in text


RESUMED = "import torch\nfrom my_layers import Block\nclass Model(Block): pass" + INPUTS.replace("4, 8", "64, 256")


@pytest.mark.slow
def test_a_campaign_does_not_resume_once_a_package_which_it_imports_was_edited(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "task.py").write_text(RESUMED)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'src'}:{sys.modules['kopt'].__path__[0]}/..")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    command = [sys.executable, "-m", "kopt", "run", "task.py", "--device", "cpu", "--threads", "1", "--trials", "1"]
    ends = []
    for text in LAYER, LAYER.replace("tanh", "sigmoid"):
        (tmp_path / "src" / "my_layers.py").write_text(text)
        ends.append(subprocess.run([*command, "--out", "out"], cwd=tmp_path, capture_output=True, text=True))
    assert [end.returncode for end in ends] == [0, 2], ends[-1].stderr
    assert "code that it imports" in ends[1].stdout + ends[1].stderr

"""A seed in the exported files: with the guard in best_operator.py, and with nothing of kopt in kernels.py."""

import pytest
import torch

import kopt
from kopt.export.bundles import make_bundle
from kopt.export.kernels_file import kernels_file
from kopt.export.operator_file import best_operator
from kopt.judge.task import ranges
from kopt.judge.task.values import Inputs
from kopt.records import Task, TaskInfo
from kopt.records.bundle import Variant
from tests.front.exports import CPU
from tests.synth.helpers import input_sets, load, seed_of
from tests.synth.modules import ranged, task

FORWARD = "return {'y': (self.fc(x) * self.gains[0] * 2).relu() * (x.shape[0] > 2), 'x': x}"
INIT = "self.fc, self.gains = nn.Linear(8, 8), [torch.ones(8)]"
SOURCES = {
    "ranges": ranged(FORWARD, [(2, 8), (12, 8), (6, 8), (8, 8)], init=INIT),
    "state": task("self.last = self.last + x\nreturn self.last * 2", init="self.last = torch.ones(5, 37)"),
}


def files_of(source):
    sets = input_sets(load(source))
    workload, _ = ranges.infer([Inputs.of((tuple(inputs), {})).specs() for inputs in sets])
    info = TaskInfo(CPU, {"eager": 1.0}, workload.inputs_at(workload.main_sizes), workload=workload)
    given = Task("task", "task.py", source)
    bundle = make_bundle(given, info, [Variant(source=seed_of(source, [])[0])])
    return best_operator(bundle, given), kernels_file(bundle, given), sets


@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_both_files_stand_alone_and_compute_the_original(name):
    *texts, sets = files_of(SOURCES[name])
    assert ("class " in texts[1].replace("class Model", "")) == (name == "state")
    for text in texts:
        assert "kopt.runtime" not in text
        file = load(text)
        new, old, calls = file.ModelNew(), file.Model(), []
        new.load_state_dict(old.state_dict())
        file.Model.forward, forward = lambda *given: calls.append(1) or forward(*given), file.Model.forward  # noqa: B023
        for inputs in sets * 2:
            torch.testing.assert_close(new(*inputs), forward(old, *inputs))
        assert calls == []


@torch.no_grad()
def test_only_sizes_in_the_ranges_take_the_fast_path():
    model = load(files_of(SOURCES["ranges"])[0]).ModelNew()
    for rows in 2, 4, 10, 12:
        model(torch.ones(rows, 8))
    with pytest.warns(UserWarning, match="has a size of 14, and only 2 to 12 were verified"):
        for shape in (14, 8), (1, 8), (1, 4, 8):
            model(torch.ones(shape))
    assert kopt.stats(model) == kopt.Stats(4, 3, {"shape": 3})

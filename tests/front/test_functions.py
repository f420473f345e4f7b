"""`kopt run FILE --entry NAME`, where NAME is a plain function of tensors."""

import inspect

import pytest
import torch

import kopt
from kopt.config.settings import Settings
from kopt.judge.task import tasks
from kopt.source.tasks import load_tasks
from tests.backend.quick import plain_seed
from tests.front.exports import export

FILE = '''
import torch

SHIFT = 1.0


class Model:
    scale = 2.0


def gate(x, dim=-1):
    """Gates."""
    return (x * Model.scale).sigmoid() * x.softmax(dim) + SHIFT


def get_init_inputs():
    return [3]


def get_inputs():
    return [torch.randn(4, 8)]
'''


def task_of(folder, source):
    (folder / "layers.py").write_text(source)
    (task,) = load_tasks([folder / "layers.py"], Settings(entry="gate"))
    return task


def test_it_is_searched_as_a_module_and_exported_as_a_function(tmp_path):
    task = task_of(tmp_path, FILE)
    with torch.no_grad():
        seed = plain_seed(tasks.load(task, torch.device("cpu")))
    file = export(tmp_path, task.source, seed, task={"entry": task.entry}, mode="eval")
    assert (str(inspect.signature(file.gate)), file.gate.__doc__) == ("(x, dim=-1)", "Gates.")
    x = torch.randn(4, 8)
    torch.testing.assert_close(file.gate(x), (2 * x).sigmoid() * x.softmax(-1) + 1)
    with pytest.warns(UserWarning, match="original code"):
        torch.testing.assert_close(file.gate(x, 0), (2 * x).sigmoid() * x.softmax(0) + 1)
    assert kopt.stats(file.gate) == kopt.Stats(1, 1, {"arguments": 1})


def test_one_that_may_reach_a_kernel_stays_an_operator(tmp_path):
    (tmp_path / "kernels.py").write_text("import triton\n")
    assert task_of(tmp_path, f"import kernels\n{FILE}").kind == "operator"

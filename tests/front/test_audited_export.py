"""The exported file under the real judge, which turns dropout off and changes weights behind its back."""

import pytest
import torch

from kopt.config.settings import Settings
from kopt.engine.pools.local import open_local_workers
from kopt.export.operator_file import render
from kopt.records import Measurement
from kopt.source.tasks import load_task
from tests.front.exports import import_file

TASK = """\ufeff# 一个任务
import torch
from gain_of_task import GAIN

print("imported")

class Model(torch.nn.Module):
\tdef __init__(self):
\t\tsuper().__init__()
\t\tself.norm = torch.nn.BatchNorm1d(16)
\t\tself.drop = torch.nn.Dropout(0.5)
\t\tself.hidden = torch.randn(16)

\tdef forward(self, x, power):
\t\tself.hidden = (self.hidden + x[0]).tanh()
\t\ty = self.drop(self.norm(x)) + self.hidden
\t\treturn torch.nn.functional.dropout(y, 0.5, self.training) ** power * GAIN

def get_inputs():
\treturn torch.randn(8, 16), 2
"""

WINNER = """
import torch
import triton
import triton.language as tl

@triton.jit
def square(x_ptr, out_ptr):
    at = tl.arange(0, 128)
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, x * x * 3)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(16)
        self.hidden = torch.randn(16)

class ModelNew(Model):
    def forward(self, x, power):
        self.hidden = (self.hidden + x[0]).tanh()
        out = torch.empty_like(x)
        square[(1,)](self.norm(x) + self.hidden, out)
        return out
"""


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.filterwarnings("error:.*original code")
async def test_a_task_with_dropout_state_and_a_neighbour(tmp_path):
    folder = tmp_path / "my tasks"
    folder.mkdir()
    (folder / "gain_of_task.py").write_text("GAIN = 3\n")
    (folder / "triton.py").write_text(TASK, newline="\r\n")
    settings = Settings(device=("cpu",), threads=1)
    task = load_task(folder / "triton.py", settings)
    async with (
        open_local_workers(settings, lazy_baselines=True) as workers,
        workers.open(task, seeds=False) as evaluator,
    ):
        audit = await evaluator.audit(render(task, evaluator.info, WINNER, None))
        assert isinstance(audit, Measurement), audit
        (tmp_path / "best_operator.py").write_text(render(task, evaluator.info, WINNER, audit))
    assert set(audit.modes) == {"train", "eval"}

    file = import_file(tmp_path / "best_operator.py")
    new, old = file.ModelNew().eval(), file.Model().eval()
    old.hidden = new.hidden.clone()
    with torch.no_grad():
        for x in torch.randn(3, 8, 16):
            torch.testing.assert_close(new(x, 2), old(x, 2))
        with pytest.warns(UserWarning, match="dropout is active"):
            assert (new.train()(x, 2) == 0).any()

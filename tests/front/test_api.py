import asyncio
import json
import subprocess
import sys

import pytest
import torch

import kopt
from kopt.records import Seed

TASK = "class Model:\n    pass\n\ndef get_inputs():\n    return []\n"


@pytest.fixture
def task(simulate, workspace):
    simulate(seeds=[Seed("compiler", "class ModelNew:\n    pass\n")], judge=lambda *_: 0.25)
    (workspace / "op.py").write_text(TASK)
    return workspace / "op.py"


def test_the_optimizer_runs_inside_a_loop_and_saves_its_result(task, workspace):
    async def cell():
        return optimizer.run()

    with pytest.warns(UserWarning, match="maco.*needs a model"):
        optimizer = kopt.TritonOptimizer("genetic_algorithm", True, task, max_generations=2, population_size=4)
    code, report = asyncio.run(cell())
    optimizer.save_result(code, report, save_path="results/")
    assert report["speedup"] == {"eager": 4, "strongest": 4}
    assert (workspace / "results" / "best_operator.py").read_text() == code
    assert json.loads((workspace / "results" / "optimization_report.json").read_text()) == report
    assert json.loads((optimizer.out / "summary.json").read_text())["strategy"] == "ga"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"algo_choice": "PSO"}, "algo_choice"), ({"time_limt": 3}, "time_limit"), ({"population_size": 0}, ">= 1")],
)
def test_bad_options_are_named(task, options, cause):
    with pytest.raises(kopt.InputError, match=cause):
        kopt.TritonOptimizer(baseline_code_path=task, **options)


@pytest.mark.parametrize(
    ("module", "inputs", "options", "cause"),
    [
        ("relu", torch.ones(2), {}, "takes an nn.Module or a function"),
        (torch.nn.ReLU(), (torch.ones(2), 1, 2), {}, "do not fit ReLU.forward"),
        (torch.nn.Linear(2, 2, device="meta"), torch.ones(2), {}, "on one device"),
        (torch.nn.ReLU(), torch.ones(2), {"device": "cuda"}, "the module is on cpu"),
        (torch.nn.ReLU(), torch.ones(2), {"mode": "eval"}, r"call \.eval\(\)"),
    ],
)
def test_optimize_refuses_what_it_cannot_do(workspace, module, inputs, options, cause):
    with pytest.raises(kopt.InputError, match=cause):
        kopt.optimize(module, inputs, **options)
    assert not (workspace / "runs").exists()


# As in a notebook: the class lives in __main__, there is no guard, and a loop is running.
SCRIPT = """
import asyncio, warnings
import torch, kopt

EPSILON = 1e-6

def normalise(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPSILON)

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(512))
        self.label = "mine"
        self.gain = lambda y: y * self.weight

    def forward(self, x, mask=None, *, rotation):
        y = normalise(x * rotation[0] + x.flip(-1) * rotation[1])
        return self.gain(torch.nn.functional.silu(y)), None

async def cell():
    return kopt.optimize(block, (x, None), {"rotation": rotation}, trials=3, threads=1)

block = Block().eval()
x, rotation = torch.randn(256, 512), (torch.randn(512), torch.randn(512))
result = asyncio.run(cell())
fast = result.module
assert result.report["trials"]["accepted"] > 0, result.report
assert isinstance(fast, Block) and fast.weight is block.weight and fast.label == "mine" and not fast.training
assert list(fast.state_dict()) == ["weight"] and "class ModelNew" in result.source
with torch.no_grad(), warnings.catch_warnings():
    warnings.filterwarnings("error", ".*original code")
    for _ in range(2):
        torch.testing.assert_close(fast(x, rotation=rotation), block(x, rotation=rotation), atol=1e-4, rtol=1e-4)
        block.weight.mul_(2)
fast(x[:3], rotation=rotation)[0].sum().backward()
assert block.weight.grad.any()
"""


@pytest.mark.slow
def test_optimize_a_live_module_from_a_script(workspace):
    (workspace / "script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert len(list(workspace.glob("runs/Block-*/report.html"))) == 1

"""The original and the winner share one file and keep their own meanings."""

import inspect
import subprocess
import sys
import textwrap

import pytest
import torch

from kopt.records import TensorSpec
from tests.front.exports import MATRIX, export

OPERATOR = """
import torch
import triton
import triton.language as tl

@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) * factor, mask=at < n)

def scale(x: torch.Tensor, factor=2.0, *, block=16):
    \"\"\"Multiply.\"\"\"
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), factor, BLOCK=block)
    return out

if __name__ == "__main__":
    raise SystemExit("the self-test ran")
"""


def test_an_operator_keeps_its_name_and_signature(tmp_path):
    # The winner's sign shows which of the two kernels of the same name ran.
    winner = OPERATOR.replace("* factor", "* -2.0").replace("block=16", "block=32")
    file = export(tmp_path, OPERATOR, winner, task={"kind": "operator", "entry": "scale"})
    assert str(inspect.signature(file.scale)) == "(x: torch.Tensor, factor=2.0, *, block=16)"
    assert file.scale.__doc__ == "Multiply."
    assert "__main__" not in file.TEXT
    x = torch.randn(4, 8)
    assert torch.equal(file.scale(x), x * -2)
    with pytest.warns(UserWarning, match="factor"):
        assert torch.equal(file.scale(x, 3.0), x * 3)
    assert torch.equal(file.scale(x[:3]), x[:3] * 2)
    assert torch.equal(file.scale(x, factor=2.0), x * -2)


def test_an_operator_checks_plain_arguments(tmp_path):
    inputs = (MATRIX, TensorSpec("args[1]", value="3.0"))
    original = "def scale(x, factor):\n    return x * factor\n"
    winner = "def scale(x, factor):\n    return x * -3\n"
    file = export(tmp_path, original, winner, inputs=inputs, task={"kind": "operator", "entry": "scale"})
    x = torch.randn(4, 8)
    assert torch.equal(file.scale(x, 3.0), x * -3)
    with pytest.warns(UserWarning, match=r"args\[1\] is 4.0, not 3.0"):
        assert torch.equal(file.scale(x, 4.0), x * 4)


MODEL = "class {name}(torch.nn.Module):\n    def forward(self, x):\n        return x * 0 + {value}\n"


@pytest.mark.parametrize(
    ("original", "slow", "winner", "fast"),
    [
        ("N = 1", "N", "N = 2", "N"),
        ("N = 1\ndef f(): return N", "f()", "N = 2\ndef f(): return N", "f()"),
        ("N = 1", "N", "N = 1\nN += 1", "N"),
        ("", "max(0, 1)", "def max(a, b): return 2", "max(0, 1)"),
        ("len = 1", "len", "", "len('ab')"),
        ("type = map = copy = warnings = 1", "type", "type = inspect = 2", "type"),
        ("from math import floor as f", "f(1.5)", "from math import ceil as f", "f(1.5)"),
        ("from math import *", "floor(1.5)", "floor = 2", "floor"),
        ("ceil = 1", "ceil", "from math import *", "ceil(1.5)"),
        ("seen = {}", "seen.setdefault(0, 1)", "seen = {}", "seen.setdefault(0, 2)"),
        ("class C: n = 1", "C.n", "class C: n = 1\nC.n = 2", "C.n"),
        ("N = 1", "N", "N = 2\nclass C:\n    N = N", "C.N"),
        ("N = 1", "N", "N = 2\ndef f(N=N): return N", "f(N=N)"),
        ("N = 1", "N", "N = 2", "int(f'{N}')"),
        ("N = 1", "N", "def f():\n    global N\n    N = 2\nf()", "N"),
        ("ModelNew = FastModel = 1", "ModelNew", "Model = 2", "Model"),
        ("a = 1; b = 5  # 中文", "a", "é = 0; a = 2; b = 5", "a + é"),
    ],
)
def test_names_do_not_leak_between_the_two(tmp_path, original, slow, winner, fast):
    original = f"import torch\n{original}\n" + MODEL.format(name="Model", value=slow)
    winner = f"from __future__ import annotations\nimport torch\n{winner}\n" + MODEL.format(name="ModelNew", value=fast)
    model = export(tmp_path, original, winner).ModelNew()
    assert model(torch.ones(4, 8)).unique().tolist() == [2]
    with pytest.warns(UserWarning, match="original code"):
        assert model(torch.ones(3)).unique().tolist() == [1]


def test_the_header_gives_the_figures_and_keeps_names_as_text(tmp_path):
    original = "import torch\n" + MODEL.format(name="Model", value=1)
    folder = tmp_path / "odd\nraise SystemExit #"
    folder.mkdir()
    text = export(folder, original, original + "class ModelNew(Model): pass", task={"precision": "tf32"}).TEXT
    header = " ".join(text.partition("\n\n")[0].replace("#", "").split())
    for fact in ("500 us", "4.00x eager", "3.00x torch.compile", "2.0e-07", "tf32", "float32[4, 8]", "Test processor"):
        assert fact in header


def test_with_no_winner_it_holds_the_original_and_says_so(tmp_path):
    original = "import torch\n" + MODEL.format(name="Model", value=1)
    file = export(tmp_path, original, None, baselines_ms={"eager": 1.0, "compile": 2.0})
    assert "No kernel beat the strongest baseline" in file.TEXT
    assert file.ModelNew.forward is file.Model.forward


@pytest.mark.slow
def test_neighbours_and_data_files_are_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # as the judge has it; the exported file runs without
    (tmp_path / "neighbour_of_task.py").write_text("ONE = 1\n")
    (tmp_path / "two.txt").write_text("2")
    original = "import pathlib, torch\nfrom neighbour_of_task import ONE\n"
    original += "TWO = int(pathlib.Path(__file__).with_name('two.txt').read_text())\n"
    original += MODEL.format(name="Model", value="ONE + TWO")
    export(tmp_path, original, original + "class ModelNew(Model): pass")
    script = """
        import torch, best_operator
        print(best_operator.ModelNew()(torch.ones(4, 8)).mean().item())
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, cwd=tmp_path / "out", text=True).strip() == "3.0"

"""change.patch applies to the user's file as it is saved, and changes only what the winner changed."""

import codecs
import shutil
import subprocess

import pytest

from kopt.export.bundles import make_bundle
from kopt.export.patch import change_patch
from kopt.records import TaskInfo, Variant
from tests.front.exports import CPU, MATRIX
from tests.operators.samples import LAUNCHER, operator, task_of, write

TEXT = "# Größe\n" + operator("def test():\n    twice(torch.randn(8))\n\ntest()\n")
SAVED = {
    "plain": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "mixed ends": lambda text: text.replace("y\n", "y\r\n").replace(":\n", ":\r\n").encode(),
    "a BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "no final newline after the change": lambda text: text.partition("\n    return y")[0].encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
}
TOOLS = {"git": ["git", "apply"], "patch": ["patch", "-p1", "-i"]}


def patch_for(task, winner):
    info = TaskInfo(CPU, {"original": 1.0}, inputs=(MATRIX,))
    variant = Variant(source=winner, origin="knobs") if winner else Variant(baseline="original")
    return change_patch(make_bundle(task, info, [variant]), task)


def apply(folder, patch, tool="git"):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    write(folder, {"change.patch": patch})
    subprocess.run([*TOOLS[tool], "change.patch"], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("form", SAVED)
def test_it_applies_however_the_file_is_saved(tmp_path, form, tool):
    task = task_of(tmp_path, SAVED[form](TEXT), "my op.py", inputs="f32[8]")
    apply(tmp_path, patch_for(task, task.source.replace("256", "64")), tool)
    assert (tmp_path / "my op.py").read_bytes() == SAVED[form](TEXT.replace("256", "64"))


def test_it_applies_at_the_top_of_a_repository_and_leaves_relative_imports(tmp_path):
    text = "from .factors import TWO\n" + TEXT.replace("return y", "return y * TWO")
    write(tmp_path, {".git/HEAD": "", "src/mylib/factors.py": "TWO = 2\n"})
    task = task_of(tmp_path, text, "src/mylib/op.py")
    apply(tmp_path, patch_for(task, task.source.replace("256", "64")), "patch")
    assert (tmp_path / "src/mylib/op.py").read_text() == text.replace("256", "64")


def test_a_changed_kernel_that_other_code_uses_gets_a_name_of_its_own(tmp_path):
    other = LAUNCHER.replace("twice(x)", "again(x)")
    task = task_of(tmp_path, operator(other), entry="twice", inputs="f32[8]")
    winner = "import math\n" + operator().replace("2 * tl", "2.0 * tl").replace(
        "triton.cdiv(x.numel(), 256)", "math.ceil(x.numel() / 256)"
    )
    apply(tmp_path, patch_for(task, winner))
    text = (tmp_path / "op.py").read_text()
    assert "\nimport math\n" in text and "2 * tl.load" in text and "2.0 * tl.load" in text
    assert other in text and "    twice_kernel_fast[(math.ceil(" in text


def test_there_is_none_without_a_change(tmp_path):
    task = task_of(tmp_path, TEXT)
    assert patch_for(task, None) is None and patch_for(task, task.source) is None

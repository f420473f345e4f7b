"""The exported files, as a reviewer reads them."""

import ast
import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kopt.export.bundles import make_bundle
from kopt.export.kernels_file import as_candidate, kernels_file
from kopt.export.operator_file import best_operator
from kopt.records import Variant
from kopt.records.workload import Range
from kopt.source.outline import defined_names
from tests.export.samples import AUDIT, INFO, ORIGINAL, ROWS, TASK, WINNER, bundle
from tests.front.exports import import_file


def run(text, folder):
    (folder / "exported.py").write_text(text)
    return import_file(folder / "exported.py")


@pytest.mark.parametrize("write", [best_operator, kernels_file])
def test_a_file_is_tidy_and_stands_alone(write, tmp_path):
    text = write(bundle(), TASK)
    for check in (["format", "--check", "--line-length=120"], ["check", "--select=E4,E7,F"]):
        command = [sys.executable, "-m", "ruff", *check, "--isolated", "-"]
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stdout
    is_import = [isinstance(node, ast.Import | ast.ImportFrom) for node in ast.parse(text).body]
    assert [kind for kind, _ in itertools.groupby(is_import)] == [True, False]
    assert defined_names(text)[:3] == ["SCALE_KERNEL_KNOBS", "soften", "scale_kernel"]
    assert "# Fuses abs, maximum and the arithmetic around them.\n@triton.jit\ndef scale_kernel" in text
    assert not [word for word in ("unused", "CHOICES", "__main__", "/home", "from kopt") if word in text]
    assert text.count("class Model(") == 1

    x = -torch.rand(4, 8)  # the winner's sign shows that it ran
    assert torch.equal(run(text, tmp_path).ModelNew()(x), x * -2)


def test_each_file_holds_only_what_it_is_for():
    best, alone = best_operator(bundle(), TASK), kernels_file(bundle(), TASK)
    assert "# Copyright stays.\n# Doubles." in best
    assert "def get_inputs" in best
    assert "OperatorGuard" not in best
    assert defined_names(alone)[-2:] == ["Model", "ModelNew"]
    assert len(defined_names(alone)) == 6
    nothing = kernels_file(make_bundle(TASK, INFO, [Variant(baseline="eager")]), TASK)
    assert "No kernel" in nothing
    assert not ast.parse(nothing).body


@pytest.mark.parametrize(
    ("setup", "value"),
    [
        ("def three(): return 3", "globals()['thr' + 'ee']()"),
        ("TABLE = []\n@TABLE.append\ndef _(): return 3", "TABLE[0]()"),
        ("TABLE = {}\nTABLE['n'] = 3", "TABLE['n']"),
        ("TABLE = []\nignored = TABLE.append(3)", "TABLE[0]"),
        ("N = 1\ndef grow():\n    global N\n    N = 3\ngrow()", "N"),
        ("try:\n    from absent import N\nexcept ImportError:\n    N = 3", "N"),
        ("import sys, types\nsys.modules['made_late'] = types.SimpleNamespace(N=3)\nimport made_late", "made_late.N"),
        ("N = 1\nN = 3\nM = N\n@triton.jit\ndef k(A=M): pass", "k.fn.__defaults__[0]"),
    ],
)
def test_tidying_keeps_what_works_through_its_effects(setup, value, tmp_path):
    source = f"{ORIGINAL}import triton\n{setup}\nclass ModelNew(Model):\n    def forward(self, x): return x * {value}\n"
    assert run(kernels_file(bundle(source), TASK), tmp_path).ModelNew()(1) == 3


def test_a_table_with_no_knobs_goes_unless_something_fills_it():
    source = WINNER.replace("{'BLOCK':32}", "{}").replace("SCALE_KERNEL_KNOBS['BLOCK']", "32")
    assert "KNOBS" not in best_operator(bundle(source), TASK)
    assert "**SCALE_KERNEL_KNOBS" in best_operator(bundle(f"{source}SCALE_KERNEL_KNOBS['BLOCK'] = 32"), TASK)


def test_variants_share_their_kernels(tmp_path):
    small = Variant((Range("n", 4, 15),), WINNER.replace("'BLOCK':32", "'BLOCK':8"))
    variants = [Variant((Range("n", 16, 31),), baseline="eager"), small, Variant(source=WINNER)]
    both = make_bundle(TASK, replace(INFO, workload=ROWS), variants, AUDIT)
    assert [both.variant_at({"n": n}) for n in (16, 15, 32)] == list(both.variants)
    text = kernels_file(both, TASK)
    assert "n from 4 to 15: ModelNew_2" in text
    assert text.count("def scale_kernel") == best_operator(both, TASK).count("def scale_kernel") == 1
    file = run(text, tmp_path)
    assert (file.SCALE_KERNEL_KNOBS, file.SCALE_KERNEL_KNOBS_2) == ({"BLOCK": 32}, {"BLOCK": 8})
    assert torch.equal(file.ModelNew_2()(torch.ones(1, 8)), torch.full((1, 8), 2.0))


@pytest.mark.filterwarnings("error:.*original code")
def test_each_size_goes_to_its_variant_and_is_planned_once(tmp_path):
    small = Variant((Range("n", 4, 15),), WINNER.replace("out, SCALE,", "out, 3,"))
    variants = [Variant((Range("n", 16, 31),), baseline="eager"), small, Variant(source=WINNER)]
    model = run(
        best_operator(make_bundle(TASK, replace(INFO, workload=ROWS), variants, AUDIT), TASK), tmp_path
    ).ModelNew()
    assert [model(-torch.ones(n, 8)).mean() for n in (4, 12, 16, 31, 32, 4096)] == [3, 3, -2, -2, 2, 2]
    assert len({*map(id, model._kopt_guard.plans.values())}) == 6


def test_a_variant_becomes_a_candidate_of_another_task(tmp_path):
    (variant,) = bundle().variants
    triple = replace(TASK, source=ORIGINAL.replace("SCALE = 2", "SCALE = 3"))
    assert run(as_candidate(variant.source, "ModelNew", triple), tmp_path).ModelNew()(torch.ones(32)).sum() == 96
    assert as_candidate(variant.source, "ModelNew", replace(TASK, source=ORIGINAL.replace("SCALE", "TWO"))) is None

"""Imports run one way, candidates' code cannot reach the answers, and the engine's process stays free of torch."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import kopt

ROOT = Path(kopt.__file__).parent
# From the top down. A layer may import only those after it.
LAYERS = {
    "kopt": "__main__ __init__ cli commands bench api backend engine worker report synth judge runtime export "
    "store hw source config wording parsing records errors",
    "kopt.engine": "campaign pipeline stages pools search llm state retry log phases disk waiting interfaces",
    "kopt.backend": "registry linking recording application outer modules hooks tracer rebinding compiler operators "
    "shortcuts server watch guard_tree tensor_memory memory variants guards tally splicing deferred patterns "
    "flat_model sizes subgraphs calls",
    "kopt.judge": "doctor recording reference candidate task",
}
MODULES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def running(node):
    """Its nodes, less those that only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running(child)


def imports_of(path):
    """The modules of kopt that a file imports, anywhere in it."""
    for node in running(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                parent = name.rpartition(".")[0]
                choices = (name, f"{name}.__init__", parent, f"{parent}.__init__")
                if name.startswith("kopt."):
                    yield next(choice for choice in choices if choice in MODULES)


IMPORTS = {name: set(imports_of(path)) for name, path in MODULES.items()}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way(package):
    order = [*LAYERS[package].split(), "__init__"]

    def rank(module):
        return order.index(module.removeprefix(f"{package}.").partition(".")[0])

    inside = {name for name in MODULES if name.startswith(f"{package}.")}
    upward = [(name, other) for name in inside for other in IMPORTS[name] & inside if rank(other) < rank(name)]
    assert upward == []


def test_no_modules_import_each_other():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # raises CycleError, which names the cycle
    assert len(order) == len(MODULES)


def test_the_candidates_side_cannot_import_the_side_with_the_answers():
    reached = {name for name in MODULES if name.startswith(("kopt.judge.candidate.", "kopt.judge.task."))}
    while more := set().union(*(IMPORTS[name] for name in reached)) - reached:
        reached |= more
    assert "kopt.judge.candidate.runner" in reached
    assert [name for name in reached if name.startswith("kopt.judge.reference.")] == []


def test_the_engine_does_not_load_torch_or_triton():
    code = """
import importlib, pkgutil, sys
import kopt.cli, kopt.engine, kopt.export, kopt.report, kopt.store
for package in (kopt.engine, kopt.export, kopt.report, kopt.store):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if "ray" not in module.name and ".runtime." not in module.name:  # the latter is text for exported files
            importlib.import_module(module.name)
print(sorted({"torch", "triton"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT.parent)
    assert result.stdout.strip() == "[]"

"""Imports run one way, and the engine's process stays free of torch."""

import ast
import subprocess
import sys
from pathlib import Path

import kopt

ROOT = Path(kopt.__file__).parent
# From the top down. A layer may import only those after it. Workers and synth are one layer: both run in workers.
LAYERS = [
    "__main__",
    "__init__",
    "cli bench",
    "api",
    "engine",
    "report",
    "store",
    "hw synth",
    "sources",
    "config input_spec",
    "model errors parsing",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def running(node):
    """Its nodes, less those that only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running(child)


def imports_of(path):
    for node in running(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    upward = []
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports_of(path):
            package, _, rest = name.partition(".")
            if package == "kopt" and RANK.get(rest.partition(".")[0], len(LAYERS)) < RANK[layer]:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []


def test_the_engine_does_not_load_torch_or_triton():
    code = """
import importlib, pkgutil, sys
import kopt.cli, kopt.engine, kopt.report, kopt.store
for package in (kopt.engine, kopt.report, kopt.store):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if "ray" not in module.name and ".runtime" not in module.name:  # the latter is text for exported files
            importlib.import_module(module.name)
print(sorted({"torch", "triton"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, cwd=ROOT.parent)
    assert result.stdout.strip() == "[]"

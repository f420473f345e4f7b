"""The analyser of global names, and the extractor that stands on it."""

import ast
import symtable
from pathlib import Path

import pytest

from kopt.source import extract
from kopt.source.imports import import_block, imports_of
from kopt.source.outline import defined_names, join, outline, undefined_names
from kopt.source.scopes import rename

SNIPPETS = [
    "def f(a, b=c):\n    return [a + d for d in e if g]",
    "class C(B):\n    n = m\n    def f(self):\n        return n",
    "def f():\n    global made\n    made = other\nprint(made)",
    "def f(xs):\n    if any((last := x) for x in xs):\n        return last",
    "match v:\n    case {'a': first, **rest}:\n        print(first, rest)",
    "try:\n    import a.b\nexcept E as error:\n    print(error, a, b)",
    "def f():\n    n = 0\n    def g():\n        nonlocal n\n        n += step\n    return g",
]


@pytest.mark.parametrize("source", [*SNIPPETS, Path(extract.__file__).read_text()], ids=range(len(SNIPPETS) + 1))
def test_undefined_names_are_those_that_the_compiler_leaves_unbound(source):
    tables = [symtable.symtable(source, "file", "exec")]
    read, bound = set(), {*__builtins__, "__file__"}
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or (symbol.is_global() and not symbol.is_local()):
                (bound if symbol.is_assigned() or symbol.is_imported() else read).add(symbol.get_name())
    assert undefined_names(source) == read - bound


def test_renaming_keeps_comments_and_leaves_locals_alone():
    source = "N = 1  # N\n\ndef f(a, N=N):\n    return [N for N in a], N, a.N\n\ng = lambda: f(N=N)\n"
    expected = "M = 1  # N\n\ndef f(a, N=M):\n    return [N for N in a], N, a.N\n\ng = lambda: f(N=M)\n"
    assert rename(source, {"N": "M"}) == expected


def test_statements_that_share_a_line_come_apart():
    source = "import os\n# why\nb = 1; a = (2,\n  3); import re\n"
    assert defined_names(source) == ["b", "a"]
    assert join(outline(source)) == "import os\n# why\nb = 1\na = (2, 3)\nimport re\n"


def test_a_block_of_imports_is_grouped_and_merged():
    lines = "import triton.language as tl, os\nfrom typing import Any\nimport torch, os\nfrom typing import cast"
    block = import_block(item for node in ast.parse(lines).body for item in imports_of(node))
    assert block == "import os\nfrom typing import Any, cast\n\nimport torch\nimport triton.language as tl"


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setattr(extract, "PACKAGE", tmp_path / "pack")
    extract.PACKAGE.mkdir()

    def write(**modules):
        extract.module_statements.cache_clear()
        for name, text in modules.items():
            (extract.PACKAGE / f"{name}.py").write_text(text)

    yield write
    extract.module_statements.cache_clear()


def test_an_extract_runs_alone_and_holds_nothing_more(package):
    package(
        __init__="from pack.low import double",
        low="import math, json\nTABLE = {}\nTABLE['two'] = 2\n\n# Twice.\ndef double(x):\n"
        "    return math.floor(x) * TABLE['two']\ndef unused(): return json",
        high='"""High."""\nfrom __future__ import annotations\nfrom pack import double as twice\n'
        "from pack.low import double, unused\ndef six(json=1): return double(twice(json)) + 2",
    )
    text = extract.extract_all({"pack.high": ["six"], "pack.low": ["double"]}).text
    scope = {}
    exec(text, scope)
    assert scope["six"]() == 6
    assert set(scope) == {"__builtins__", "math", "TABLE", "double", "twice", "six"}
    assert text.count("# Twice.\ndef double") == 1


def test_a_name_with_two_meanings_or_none_is_refused(package):
    package(a="N = 1\ndef f(): return N", b="from pack.a import f\nN = 2\ndef g(): return f() + N")
    with pytest.raises(ValueError, match=r"`N` comes from both pack\.a and pack\.b"):
        extract.extract_all({"pack.b": ["g"]})
    with pytest.raises(ValueError, match="does not define h"):
        extract.extract_all({"pack.b": ["h"]})

import ast
import json
import random
import textwrap

import pytest

from kopt.engine.llm.replies import read_candidate
from kopt.records import Failure, Reason, Reply
from kopt.source.outline import bound_by, outline, undefined_names
from kopt.source.tasks import MAX_SOURCE_BYTES
from tests.llm.samples import CANDIDATE, IMPORTS, KERNEL, LAUNCHER, MODULE, OPERATOR, REFERENCE, TASK, network

OTHER = CANDIDATE.replace("* 2", "+ 7")
NEW_KERNEL = KERNEL.split("\n\n\n")[1].replace("* 2", "+ 7")


def fenced(code, language="python"):
    return f"```{language}\n{code}```\n"


def meaning(source):
    return ast.dump(ast.parse(source))


def read(text, parent=None, task=TASK, finish="stop"):
    return read_candidate(Reply(text, "openai/mock", finish), task, parent)


WRITINGS = {
    "one fence": fenced(CANDIDATE),
    "no fence": CANDIDATE,
    "no language": fenced(CANDIDATE, ""),
    "another language name": fenced(CANDIDATE, "Triton title='x.py'"),
    "tildes": f"~~~py\n{CANDIDATE}~~~",
    "four backticks": f"````python\n{CANDIDATE}````",
    "fence after prose on its line": f"Here it is: ```python\n{CANDIDATE}```",
    "fence closed on the last line": f"```python\n{CANDIDATE.rstrip()}```\nDone.",
    "fence never closed": f"Sure.\n```python\n{CANDIDATE}",
    "indented in a list": "1. The file:\n" + textwrap.indent(fenced(CANDIDATE), "   "),
    "prose and no fence": f"Here's the kernel, which I import below:\n\n{CANDIDATE}\nIt fuses (relu, scale).",
    "crlf and a byte order mark": "\ufeff" + fenced(CANDIDATE).replace("\n", "\r\n"),
    "copied from a web page": fenced(CANDIDATE).replace("    ", "\u00a0 \u00a0 "),
    "copied from a terminal": fenced(CANDIDATE).replace("import", "\x1b[32mimport\x1b[0m"),
    "think tags": f"<think>\nPerhaps\n{fenced(OTHER)}</think>\n{fenced(CANDIDATE)}",
    "a closing think tag alone": f"Perhaps\n```python\n{OTHER}\n</think>\n\n{CANDIDATE}",
    "a draft first": f"{fenced(OTHER)}That is wrong. Instead:\n{fenced(CANDIDATE)}",
    "a broken draft first": f"{fenced(OTHER.replace('):', ')'))}Again:\n{fenced(CANDIDATE)}",
    "the reference quoted after": f"{fenced(CANDIDATE)}It replaces\n{fenced(REFERENCE)}",
    "the reference quoted before": f"{fenced(REFERENCE)}becomes\n{fenced(CANDIDATE)}",
    "usage and shell after": fenced(CANDIDATE)
    + fenced("m = ModelNew()\nm(x)\n")
    + fenced("pip install triton\n", "sh"),
    "an excerpt after": f"{fenced(CANDIDATE)}The key part:\n{fenced('class ModelNew(nn.Module): ...' + chr(10))}",
    "in three fences": f"{fenced(IMPORTS)}The kernel:\n{fenced(KERNEL)}The module:\n{fenced(MODULE)}",
    "three fences and usage": fenced(IMPORTS) + fenced(KERNEL) + fenced(MODULE) + fenced("y = ModelNew()(x)\n"),
    "code tags": f"<code>\n{CANDIDATE}</code>",
    "json": json.dumps({"idea": "fuse", "code": CANDIDATE}),
    "fenced json": fenced(json.dumps({"code": CANDIDATE}) + "\n", "json"),
    "forgotten imports": fenced(f"{KERNEL}\n\n{MODULE}"),
}


@pytest.mark.parametrize("parent", [None, OTHER.replace("+ 7", "- 1")], ids=["seed", "edit"])
@pytest.mark.parametrize("text", WRITINGS.values(), ids=WRITINGS)
def test_the_code_is_found_however_it_is_written(text, parent):
    assert meaning(read(text, parent)) == meaning(CANDIDATE)


def test_fences_and_tags_inside_the_code_stay_code():
    code = (
        CANDIDATE
        + '\n\ndef note():\n    """Use:\n    ```\n    run("</think>")\n    ```\n    """\n    return "\u2028"\n'
    )
    assert read(fenced(code)) == code
    assert read(code) == code


FAILURES = {
    "prose": ("You could try larger blocks.", Reason.NO_CODE),
    "one word": ("Sorry", Reason.NO_CODE),
    "nothing": (" \n", Reason.NO_CODE),
    "only a shell command": (fenced("pip install triton\n", "bash"), Reason.NO_CODE),
    "only imports": (fenced(IMPORTS), Reason.NO_CODE),
    "code only while thinking": (f"<think>{fenced(OTHER)}</think>I cannot improve it.", Reason.NO_CODE),
    "endless thinking": (f"<think>{fenced(OTHER)}", Reason.TRUNCATED),
    "cut in a line": ("```python\n" + OTHER[:-60], Reason.TRUNCATED),
    "cut between lines": ("```python\n" + OTHER.removesuffix("        return out\n"), Reason.TRUNCATED),
    "the parent": (fenced(CANDIDATE), Reason.UNCHANGED),
    "the parent with comments": (fenced(f'"""Faster."""\n# Idea: none\n{CANDIDATE}'), Reason.UNCHANGED),
    "a part of the parent": (fenced(KERNEL), Reason.UNCHANGED),
    "the reference": (fenced(REFERENCE), Reason.UNCHANGED),
    "bad syntax": (fenced(OTHER.replace("BLOCK)\n", "BLOCK\n")), Reason.SYNTAX_ERROR),
    "bad syntax after a draft": (fenced(OTHER) + fenced(OTHER + "def (\n"), Reason.SYNTAX_ERROR),
    "bad syntax with no fence": (OTHER.replace("self, x):", "self, x)"), Reason.SYNTAX_ERROR),
    "a null byte": (fenced(OTHER + "\0\n"), Reason.SYNTAX_ERROR),
    "deep nesting": (fenced(OTHER + "x = " + "-" * 9000 + "1\n"), Reason.SYNTAX_ERROR),
    "another class": (fenced(OTHER.replace("ModelNew", "Faster")), Reason.INTERFACE),
    "an unrelated function": (fenced("def hello():\n    return 1\n"), Reason.INTERFACE),
    "too long": (fenced(OTHER + "#" * MAX_SOURCE_BYTES), Reason.TOO_LARGE),
}


@pytest.mark.parametrize(("text", "reason"), FAILURES.values(), ids=FAILURES)
def test_what_is_no_new_file_is_a_failure(text, reason):
    assert read(text, CANDIDATE).reason == reason


@pytest.mark.parametrize(
    ("finish", "reason"), [("length", Reason.TRUNCATED), ("refusal", Reason.REFUSED), ("error", Reason.LLM_ERROR)]
)
def test_a_reply_that_did_not_finish_is_a_failure_whatever_it_holds(finish, reason):
    assert read(fenced(CANDIDATE), finish=finish).reason == reason


def test_a_syntax_error_quotes_its_line():
    assert "def forward(self, x)" in read(fenced(CANDIDATE.replace("self, x):", "self, x)"))).detail


PARTS = {
    "a kernel": fenced(NEW_KERNEL),
    "a kernel with imports": fenced(f"{IMPORTS}\n{NEW_KERNEL}"),
    "a kernel and a placeholder": fenced(f"{NEW_KERNEL}\n\nclass ModelNew(nn.Module):\n    ...  # as before\n"),
    "the parent, then a kernel": fenced(CANDIDATE) + fenced(NEW_KERNEL),
    "search and replace": fenced(
        "<<<<<<< SEARCH\n{}\n=======\n{}\n>>>>>>> REPLACE\n".format(*(k.splitlines()[-1] for k in (KERNEL, NEW_KERNEL)))
    ),
    "a diff": fenced(
        "--- a\n+++ b\n@@ -1 +1 @@\n {1}\n-{0}\n+{2}\n".format(
            *KERNEL.splitlines()[:-3:-1], NEW_KERNEL.splitlines()[-1]
        ),
        "diff",
    ),
}


@pytest.mark.parametrize("text", PARTS.values(), ids=PARTS)
def test_a_part_is_spliced_into_the_parent(text):
    assert meaning(read(text, CANDIDATE)) == meaning(OTHER)


def test_a_method_replaces_the_parents():
    method = MODULE.split("\n", 1)[1].replace("return out", "return out + 1")
    assert meaning(read(fenced(method), CANDIDATE)) == meaning(CANDIDATE.replace("return out", "return out + 1"))


def test_definitions_and_edits_can_come_together():
    edit = "<<<<<<< SEARCH\nreturn out\n=======\nout += 1\nreturn out\n>>>>>>> REPLACE\n"
    expected = OTHER.replace("return out", "out += 1\n        return out")
    assert meaning(read(fenced(NEW_KERNEL) + edit, CANDIDATE)) == meaning(expected)
    assert read(edit + edit[:30], CANDIDATE).reason == Reason.TRUNCATED


def test_an_edit_that_does_not_fit_says_so():
    failure = read("<<<<<<< SEARCH\nnot there\n=======\nx\n>>>>>>> REPLACE\n", CANDIDATE)
    assert "are not in the file" in failure.detail


def test_splicing_a_hot_kernel_leaves_the_rest_of_a_large_file():
    parent = network()
    answer = (
        "from triton.language.extra import libdevice\n\nWIDTH = 64\n"
        'STEP7_KNOBS = {"BLOCK": WIDTH}\n\n@triton.jit\ndef soften(x):\n    return libdevice.tanh(x)\n\n'
        "@triton.jit\ndef step7(x, BLOCK: tl.constexpr):\n    soften(tl.load(x))\n"
    )
    source = read(fenced(answer), parent)
    assert not undefined_names(source)
    assert source.index("WIDTH = 64") < source.index("STEP7_KNOBS =")
    assert source.count("def step7(") == source.count("STEP7_KNOBS =") == 1
    kept = {each.text.strip() for each in outline(source)}
    lost = [each.name for each in outline(parent) if each.text.strip() not in kept]
    assert lost == ["STEP7_KNOBS", "step7"]


def test_a_kernel_that_the_answer_puts_out_of_use_is_dropped():
    parent = CANDIDATE + 'RELU_CHOICES = {"BLOCK": (64, 256)}\nSHIFT = 1\n'
    answer = NEW_KERNEL.replace("relu", "fused") + "\n\n" + MODULE.replace("relu", "fused")
    source = read(fenced(answer.replace("**RELU_KNOBS", "BLOCK=64 << SHIFT")), parent)
    assert bound_by(each for each in outline(source) if not each.is_import) == {"fused", "ModelNew", "SHIFT"}


def test_names_of_the_reference_are_brought_along():
    source = read(fenced(CANDIDATE.replace("ModelNew(nn.Module)", "ModelNew(Model)")))
    assert not undefined_names(source)
    assert source.index("SCALE = 2.0") < source.index("class Model(") < source.index("class ModelNew(")
    assert "get_inputs" not in source


def test_an_operators_kernel_is_spliced_into_its_original():
    assert meaning(read(fenced(NEW_KERNEL), task=OPERATOR)) == meaning(OPERATOR.source.replace("* 2", "+ 7"))
    assert read(fenced(LAUNCHER), task=OPERATOR).reason == Reason.UNCHANGED


def test_damaged_replies_give_a_file_that_parses_or_a_failure():
    rng = random.Random(0)
    texts = [*WRITINGS.values(), *PARTS.values()]
    for _ in range(400):
        text = rng.choice(texts)
        start = rng.randrange(len(text))
        text = (
            text[:start] + rng.choice(["", "```", "\n", '"""', "\ud800", "\\", ";"]) + text[start + rng.randrange(80) :]
        )
        result = read(text, rng.choice([None, CANDIDATE]))
        assert isinstance(result, Failure) or "ModelNew" in bound_by(outline(result))

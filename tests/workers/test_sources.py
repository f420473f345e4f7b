import codecs

import pytest

from kopt.config.settings import Settings
from kopt.errors import InputError
from kopt.records import TensorSpec
from kopt.source.inputs import parse_inputs
from kopt.source.tasks import MAX_SOURCE_BYTES, BrokenTask, load_task, load_tasks, read_source

MODULE = "# 归一化\nclass Model:\n\tpass\ndef get_inputs():\n\treturn ()\n"
OPERATOR = "import triton\n@triton.jit\ndef kernel(x):\n    pass\ndef first(x):\n    kernel[(1,)](x)\n"


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "saved",
    [
        MODULE.replace("\n", "\r\n").encode(),
        MODULE.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + MODULE.encode(),
        MODULE.encode("utf-16"),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, saved):
    assert read_source(write(tmp_path, "my task.py", saved)) == MODULE


def test_a_file_may_start_with_a_wide_character_in_a_comment(tmp_path):
    assert read_source(write(tmp_path, "t.py", "#归\nx = 1\n")) == "#归\nx = 1\n"


def test_a_coding_line_is_obeyed_and_lines_keep_their_numbers(tmp_path):
    assert read_source(write(tmp_path, "t.py", ("# coding: gbk\n" + MODULE).encode("gbk"))) == "\n" + MODULE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x = 1\ndef broken(:\n", "line 2: syntax error"),
        (b"x = 1\n" + MODULE.encode("gbk"), "line 2: the text is not utf-8"),
        ("#" * (MAX_SOURCE_BYTES + 1), "limit of 4 MB"),
        ("class Model: pass", "no `get_inputs"),
        ("x = 1\ny = 2\0\n", "line 2: syntax error"),
        ("", "not a task"),
        (OPERATOR, "does not say what to call `first` with"),
        (OPERATOR + "def second(x):\n    kernel[(2,)](x)\n", r"\(first, second\); pass --entry"),
    ],
    ids=range(8),
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_task(write(tmp_path, "t.py", content), Settings())


def test_the_entry_is_the_function_that_launches_a_kernel(tmp_path):
    task = load_task(write(tmp_path, "t.py", OPERATOR), Settings(inputs="f32[4]"))
    assert (task.kind, task.entry) == ("operator", "first")


def test_a_folder_gives_its_tasks_distinct_names_and_leaves_helpers_out(tmp_path):
    for name in ("a/net.py", "b/net.py"):
        write(tmp_path, name, "import layers\n" + MODULE)
    write(tmp_path, "a/layers.py", "class Model: pass")
    write(tmp_path, "broken.py", "def (")
    write(tmp_path, "out/campaign.db", "")
    write(tmp_path, "out/net/best_operator.py", MODULE)
    tasks = load_tasks([tmp_path, tmp_path / "a/net.py"], Settings())
    assert [task.name for task in tasks] == ["net-a", "net-b", "broken"]
    assert isinstance(tasks[2], BrokenTask)


def test_inputs_hold_tensors_and_plain_values():
    tensors = [TensorSpec("", "float32", (2, 3)), TensorSpec("", "int64", ())]
    assert parse_inputs("f32[2, 3],i64[],1e-5,causal=True") == ([*tensors, 1e-5], {"causal": True})


@pytest.mark.parametrize("text", ["", "f33[4]", "f32[0]", "f32[4", "f32[n]", "open('x')"])
def test_bad_inputs_are_refused(text):
    with pytest.raises(InputError, match="--inputs"):
        parse_inputs(text)


@pytest.mark.parametrize("wrapper", ["def norm(x):\n    return Norm.apply(x)\n", "norm = Norm.apply\n"])
def test_the_entry_may_launch_through_an_autograd_function(tmp_path, wrapper):
    function = "class Norm(Function):\n    def forward(ctx, x):\n        kernel[(1,)](x)\n"
    source = OPERATOR.partition("def first")[0] + function + wrapper + "def check(x):\n    norm(x)\n"
    assert load_task(write(tmp_path, "t.py", source), Settings(inputs="f32[4]")).entry == "norm"

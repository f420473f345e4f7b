"""What the text of an operator's file tells: its entry, its tests and its package."""

import pytest

from kopt.config.settings import Settings
from kopt.errors import InputError
from kopt.source.neighbours import neighbours
from kopt.source.operators import as_candidate_of
from kopt.source.tasks import load_task, load_tasks
from tests.operators.samples import INPUTS, LAUNCHER, LAYER, operator, task_of, write

TESTS = {
    "a benchmark": "def benchmark():\n    import time\n    time.sleep(10)\nbenchmark()",
    "a gradient check": "x = torch.randn(8, requires_grad=True)\n(2 * x).sum().backward()",
    "a call on a GPU": "result = twice(torch.randn(4096, device='cuda'))",
    "a test that is called": "def test():\n    return twice(torch.randn(4096))\nresult = test()",
    "a main block": "if __name__ == '__main__':\n    print(twice(torch.ones(3)))",
    "a test with its own import": "import pytest\n@pytest.mark.parametrize('n', [1])\ndef test_it(n):\n    twice(n)",
    "a seed for a test": "torch.manual_seed(0)\nprint(twice(torch.randn(3)))",
    "a loop": "for n in (1, 2):\n    x = torch.ones(n)\n    assert twice(x).sum() == 2 * n",
}
SETTING_UP = [
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.set_default_dtype(torch.float16)",
    "SIZES = {}\nSIZES['block'] = 256",
    "fast = torch.compile(twice)",
    "torch.manual_seed(0)\nNOISE = torch.randn(3)\ndef noisy(x):\n    return twice(x) + NOISE",
]


@pytest.mark.parametrize("name", TESTS)
def test_a_files_tests_are_no_part_of_the_task(tmp_path, name):
    task = task_of(tmp_path, operator(INPUTS, TESTS[name]))
    assert (task.entry, task.source, task.calls) == ("twice", operator(INPUTS), None)


@pytest.mark.parametrize("code", SETTING_UP)
def test_what_sets_the_operator_up_stays(tmp_path, code):
    task = task_of(tmp_path, operator(INPUTS, code, TESTS["a loop"]), entry="twice")
    assert task.source.rstrip() == operator(INPUTS, code)


def test_data_that_is_gathered_for_a_test_is_not_made_by_the_task(tmp_path):
    tests = "group = []\nfor n in (1, 2):\n    group.append(torch.rand(n))\nprint([twice(x) for x in group])"
    assert "torch.rand" not in task_of(tmp_path, operator(tests)).source


def test_lines_keep_their_numbers(tmp_path):
    text = operator(TESTS["a test that is called"], INPUTS)
    lines = [source.split("\n").index("def get_inputs():") for source in (text, task_of(tmp_path, text).source)]
    assert lines[0] == lines[1]


def test_an_edited_copy_of_the_file_is_a_candidate_without_its_tests(tmp_path):
    text = operator(TESTS["a test that is called"])
    assert as_candidate_of(task_of(tmp_path, text), text.replace("256", "64")) == operator().replace("256", "64")


def test_a_method_can_be_the_entry(tmp_path):
    task = task_of(tmp_path, operator(LAYER, INPUTS), entry="Twice")
    assert task.entry == "Twice_apply" and task.source.endswith("\nTwice_apply = Twice.apply\n")


def test_the_count_of_inputs_tells_launchers_apart(tmp_path):
    other = LAUNCHER.replace("twice(x)", "scaled(x, factor)")
    assert task_of(tmp_path, operator(other), inputs="f32[8],2.0").entry == "scaled"


@pytest.mark.parametrize(
    ("text", "entry", "cause"),
    [
        (operator(INPUTS), "twice_kernel", "is a kernel of .*; name the function that launches it"),
        (operator(INPUTS), "thrice", "has no function `thrice` for --entry; these launch a kernel: twice"),
        (operator(), None, r"does not say what to call `twice` with\. It takes \(x\)"),
        (operator(launcher=""), None, "never launches its kernels"),
        (operator(launcher="twice_kernel[(1,)](x, y, 4, 4)"), None, "launches its kernels only in its tests"),
    ],
    ids=range(5),
)
def test_a_file_with_no_entry_is_told_why(tmp_path, text, entry, cause):
    with pytest.raises(InputError, match=cause):
        task_of(tmp_path, text, entry=entry)


@pytest.fixture
def package(tmp_path, monkeypatch):
    imports = "from . import sizes\nfrom ..factors import TWO\nprint(sizes, TWO)\n"
    files = {"__init__.py": "from .ops.op import twice as double\n", "factors.py": "TWO = 2\n", "ops/sizes.py": ""}
    uses = LAUNCHER.replace("return y", "return y * TWO * sizes.ONE")
    write(tmp_path / "mylib", files | {"ops/op.py": imports + operator(INPUTS, launcher=uses)})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "mylib"


@pytest.mark.parametrize("name", ["mylib/ops/op.py", "mylib/ops/op.py:twice", "mylib.ops.op:twice", "mylib:double"])
def test_a_file_in_a_package_is_found_by_its_path_or_its_module(package, name):
    (task,) = load_tasks([name], Settings())
    assert (task.name, task.path, task.entry) == ("op", str(package / "ops/op.py"), "twice")
    assert task.source.startswith("from mylib.ops import sizes\nfrom mylib.factors import TWO\n")
    assert set(neighbours(task)) == {"../__init__.py", "../factors.py", "sizes.py"}


def test_a_module_that_is_not_there_is_named(package):
    with pytest.raises(InputError, match=r"cannot find the module `mylib\.other`"):
        load_task("mylib.other:twice", Settings())


def test_two_entries_of_one_file_are_two_tasks(tmp_path):
    write(tmp_path, {"op.py": operator(LAUNCHER.replace("twice(x)", "again(x)"), INPUTS)})
    tasks = load_tasks([f"{tmp_path}/op.py:{entry}" for entry in ("twice", "again")], Settings())
    assert [(task.name, task.entry) for task in tasks] == [("op-twice", "twice"), ("op-again", "again")]

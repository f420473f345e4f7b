"""Workers are born with their task's libraries, and each kernel is compiled once."""

import inspect
import os
from types import SimpleNamespace

import psutil
import pytest
from triton.compiler.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from kopt.engine.pools.local.processes import Worker
from kopt.hw.worker.messages import Compiled
from kopt.judge.candidate.building import Builder, Launch
from kopt.judge.task.kernel_reuse import _top_level_function
from kopt.records import Candidate, Device, Measurement, Task
from kopt.source.libraries import library_names
from tests.judge.bench import python

TASK = python("""
    import importlib, sys
    HAD = [name in sys.modules for name in ("httpx", "typer")]
    import httpx
    importlib.import_module("typer")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.rand(64, dtype=torch.float64))
            self.float()

        def forward(self, x):
            return x * self.gain

    def get_inputs():
        return [torch.randn(64)]
""")
CANDIDATE = python("""
    from kopt_task import HAD, Model
    WIDE = tl.float32

    @triton.jit
    def times(a, b):
        return a.to(WIDE) * b

    @triton.jit
    def scale(x, gain, out, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK)
        tl.store(out + i, times(tl.load(x + i), tl.load(gain + i)))

    class ModelNew(Model):
        def forward(self, x):
            out = torch.empty_like(x)
            scale[(1,)](x, self.gain, out, BLOCK=64)
            return out
""")


@pytest.fixture
def compile_(bench, monkeypatch):
    """Gives the compiler's own answer."""
    ask, answers = Worker.ask, []

    async def asking(*arguments, **options):
        answers.append(await ask(*arguments, **options))
        return answers[-1]

    def compile_(source):
        bench.portal.call(bench.evaluator(TASK).compile, Candidate(source, ""))
        return [answer for answer in answers if isinstance(answer, Compiled)][-1]

    monkeypatch.setattr(Worker, "ask", asking)
    return compile_


def test_a_runner_has_the_libraries_that_its_task_names_or_merely_loads(bench):
    assert isinstance(bench.judge(TASK, f"{CANDIDATE}\nassert HAD == [True, True], HAD\n"), Measurement)


def test_a_kernel_is_compiled_again_only_if_its_meaning_changes(compile_):
    assert (compile_(CANDIDATE).kernels, compile_(CANDIDATE).note) == (1, "")
    reformatted = CANDIDATE.replace("    i = tl.arange(0, ", '    """Scales."""\n    i = tl.arange(  # all\n0, ')
    assert compile_(f"\n\n\n{reformatted}").new_kernels == 0
    for old, new in (("WIDE = tl.float32", "WIDE = tl.float64"), ("* b", "+ b"), ("BLOCK=64", "BLOCK=32")):
        assert compile_(CANDIDATE.replace(old, new)).new_kernels == 1, new


def test_one_kernel_that_fails_does_not_keep_the_others_from_being_compiled(compile_):
    launches = "".join(f"        scale[(1,)](x, self.gain, out, BLOCK={block})\n" for block in (3, 8))
    source = CANDIDATE.replace("        return out\n", f"{launches}        return out\n")
    [[fault]] = compile_(source).faults
    assert (fault.kernel, fault.is_certain) == ("scale", True) and "power of 2" in fault.failure.detail
    assert compile_(CANDIDATE.replace("BLOCK=64", "BLOCK=8")).new_kernels == 0


def test_each_variant_of_a_sweep_is_told_of_its_own_faults(bench):
    bad, good = (CANDIDATE.replace("BLOCK=64", f"BLOCK={block}") for block in (5, 16))
    for sources in ([bad, good, f"{bad}# again"], [good, bad]):  # the second job finds the compiler of the first
        found = bench.portal.call(bench.evaluator(TASK).compile_settings, sources)
        assert [list(faults) for faults in found] == [[] if each is good else ["scale"] for each in sources]


@pytest.mark.parametrize("change", [("* b", "+ b"), ("WIDE = tl.float32", "WIDE = tl.int32")])
def test_a_runner_that_has_loaded_a_kernel_does_not_take_another_for_it(bench, change):
    evaluator = bench.evaluator(TASK)
    outcomes = [
        bench.portal.call(evaluator.measure, Candidate(source, "one structure"))
        for source in (CANDIDATE, CANDIDATE.replace(*change), CANDIDATE)
    ]
    assert [isinstance(each, Measurement) for each in outcomes] == [True, False, True]


@pytest.mark.parametrize(
    "body",
    ["x = (1,\n)\n# remark\n\n    return x", 'x = """\nflush left\n"""\n    return x', "x = [\n1]\n    return x"],
)
def test_a_function_is_never_cut_short(body):
    lines = f"@jit\ndef kernel(\n    a,\n):\n    {body}\n\n# next\nLATER = 1\n".splitlines(keepends=True)
    assert _top_level_function(lines) in (None, inspect.getblock(lines))


def test_a_task_is_forked_from_an_earlier_one_that_names_the_same_packages(bench):
    servers = []
    for number in range(2):
        task = TASK.replace("HAD = ", f"HAD = {number}  # ")
        server = bench.portal.call(bench.evaluator(task)._spawner.server, bench.pool.placements[0])
        servers.append(psutil.Process(server.pid).parent())
    assert servers[0] == servers[1] and servers[0].ppid() != os.getpid()


def test_the_names_of_libraries_are_read_from_a_task_and_its_neighbours(tmp_path):
    (tmp_path / "parts.py").write_text("from timm.layers import Mlp\n")
    source = "import transformers as hf, parts\ndef build():\n    return hf.models.bert.BertModel(hf.BertConfig())\n"
    names = library_names(Task("task", str(tmp_path / "task.py"), source))
    assert {"transformers.models.bert.BertModel", "transformers.BertConfig", "timm.layers.Mlp"} <= set(names)

    (tmp_path / "parts.py").write_text("from os import environ\nenviron['HF_HOME'] = '/models'\n")
    assert library_names(Task("task", str(tmp_path / "task.py"), source)) == ()


@pytest.mark.parametrize("kind", [ASTSource, GluonASTSource])
def test_looking_for_missing_kernels_compiles_none(tmp_path, kind):
    source, options = SimpleNamespace(hash=lambda: "text"), SimpleNamespace(hash=lambda: "+options")
    launch = Launch("kernel", lambda: kind.make_ir(source, None, options, None, None, None), False)
    assert Builder(Device("cpu", "any"), str(tmp_path)).look_up([launch]) == ["text+options"]

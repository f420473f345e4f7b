"""Profiles of candidates on a CPU, through the real pool."""

import subprocess
import sys

import psutil
import pytest

from kopt.engine.pools.local import profiling
from kopt.hw.profilers import perf
from kopt.records import Candidate
from tests.engine.processes import ROOT, is_gone, wait_for
from tests.judge.bench import python

TASK = python("""
    class Model(nn.Module):
        def forward(self, x):
            return x.exp()

    def get_inputs():
        return [torch.randn(1024)]
""")
CANDIDATE = python("""
    @triton.jit
    def warm_up(x):
        at = x + tl.arange(0, 1024)
        for _ in range(1000):
            tl.store(at, tl.exp(-tl.load(at)))

    @triton.jit
    def measured(x):
        at = x + tl.arange(0, 1024)
        for _ in range(1000):
            tl.store(at, tl.exp(-tl.load(at)))

    class ModelNew(nn.Module):
        warm = False

        def forward(self, x):
            for _ in range(0 if self.warm else 500):
                warm_up[(1,)](x)
            self.warm = True
            measured[(1,)](x)
            return x
""")
ENGINE = """
import anyio, pathlib, sys
from kopt.engine.pools.local import profiling

placement = type("Placement", (), {"cuda_selector": ""})
chain = ["sh", "-c", "sh -c 'sleep 600 & wait' & wait"]
anyio.run(profiling._run, placement, chain, pathlib.Path(sys.argv[1]))
"""


@pytest.fixture
def profile(bench, monkeypatch):
    if bench.on_gpu:
        pytest.skip("needs the CPU as the target")
    # A profiler remembers that its tool is missing.
    monkeypatch.setattr(bench.pool, "profiler", profiling.Profiler(bench.pool.fork_server, ()))
    evaluator = bench.evaluator(TASK)
    return lambda source: bench.portal.call(evaluator.profile, Candidate(source, ""))


@pytest.fixture
def needs_perf():
    if reason := perf.unavailable():
        pytest.skip(reason)


def test_without_perf_the_estimate_comes_back_with_a_note(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = profile(CANDIDATE)
    assert result.tool == "estimate"
    assert result.note.startswith("perf is not installed")


@pytest.mark.slow
def test_only_warm_calls_are_profiled(profile, needs_perf):
    result = profile(CANDIDATE)
    assert result.tool == "perf", result.note
    assert result.hot_spots[0][0] == "measured_program"
    assert "measured_program" in result.flame_graph
    assert "warm_up" not in result.flame_graph
    assert "ipc" in result.totals or "could not all be read" in result.note


@pytest.mark.slow
def test_a_candidate_that_hangs_is_ended(profile, needs_perf, monkeypatch):
    monkeypatch.setattr(profiling, "_LIMIT_S", 1)
    assert "more than 1 s" in profile(f"{CANDIDATE}\nwhile True: pass").note


@pytest.mark.slow
def test_a_candidate_that_crashes_gives_no_profile(profile, needs_perf):
    result = profile(f"{CANDIDATE}\nimport os\nos.abort()")
    assert result.tool == "estimate"
    assert result.note.startswith("The run under perf")


def test_a_tools_processes_die_with_the_engine(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ENGINE, tmp_path], cwd=ROOT) as engine:
        try:
            descendants = psutil.Process(engine.pid).children
            wait_for(lambda: any(child.name() == "sleep" for child in descendants(recursive=True)), engine)
            started = descendants(recursive=True)
        finally:
            engine.kill()
    wait_for(lambda: all(map(is_gone, started)))

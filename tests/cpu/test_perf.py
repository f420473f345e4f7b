import os
import sys
from xml.etree import ElementTree

import pytest

from kopt.hw import flame_graph, perf
from kopt.model import Profile

ESTIMATE = Profile("estimate", totals={"bandwidth_pct": 40.0}, note="Estimated.")
WORKLOAD = """
import pathlib, sys, time
import torch, triton, triton.language as tl
from kopt.hw import cpu, perf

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

def repeat(kernel):
    start = time.process_time()
    while time.process_time() < start + 0.3:
        kernel[(1,)](x)

cpu.activate()
x = torch.ones(1024)
repeat(measured)
repeat(warm_up)
with perf.counting(pathlib.Path(sys.argv[1])):
    repeat(measured)
repeat(warm_up)
"""


def test_counters_add_up_over_kinds_of_core_and_skip_what_is_missing():
    text = (
        "# started\n\n12.5;msec;task-clock:u;12500;100.00;;\n600;;cpu_core/cycles:u/;1;100.00;;\n"
        "400;;cpu_atom/cycles:u/;1;100.00;;\n2500;;instructions:u;1;100.00;2.5;insn per cycle\n"
    )
    assert perf.parse_counters(text + "<not supported>;;cache-references;0;100.00;;\n") == {"ipc": 2.5}
    assert perf.parse_counters("80;;cache-references;1\n20;;cache-misses;1\n") == {"cache_miss_pct": 25}


def test_stacks_are_counted_from_the_outermost_frame():
    sample = "\n\t 11 [unknown] (/lib/libc.so.6)\n\t 2f at::add(int) (/a b/torch.so)\n\t 0 [unknown] ([unknown])\n"
    assert perf.parse_stacks(f"{sample}\n{sample}\nnoise") == {("at::add(int)", "[libc.so.6]"): 2}


def test_flame_graph_is_to_scale_and_keeps_symbols_as_text():
    svg = ElementTree.fromstring(flame_graph.render({("main", "f<script>&\x01"): 3, ("main",): 1}))
    widths = {box[0].text.split(":")[0]: float(box[1].get("width")) for box in svg.findall("{*}g")}
    assert widths == {"all": 1200, "main": 1200, "f<script>&": 900}


def test_without_perf_the_estimate_comes_back_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with perf.counting(tmp_path):
        result = perf.profile([sys.executable, "-c", ""], tmp_path, ESTIMATE)
    assert (result.tool, result.totals) == ("estimate", ESTIMATE.totals)
    assert result.note.startswith("perf is not installed")


@pytest.mark.slow
def test_only_the_counted_part_is_profiled(tmp_path):
    if reason := perf.unavailable():
        pytest.skip(reason)
    script = tmp_path / "workload.py"
    script.write_text(WORKLOAD)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = perf.profile([sys.executable, str(script), str(tmp_path)], tmp_path, ESTIMATE, env=env)
    assert result.tool == "perf", result.note
    assert result.hot_spots[0][0] == "measured_program"
    assert "measured_program" in result.flame_graph
    assert "warm_up" not in result.flame_graph
    assert result.totals["bandwidth_pct"] == 40
    assert "ipc" in result.totals or "could not all be read" in result.note


@pytest.mark.slow
def test_a_command_that_hangs_is_ended(tmp_path):
    if reason := perf.unavailable():
        pytest.skip(reason)
    assert "more than 1 s" in perf.profile(["sleep", "100"], tmp_path, ESTIMATE, limit_s=1).note


@pytest.mark.slow
def test_a_command_that_crashes_gives_no_profile(tmp_path):
    if reason := perf.unavailable():
        pytest.skip(reason)
    assert perf.profile([sys.executable, "-c", "import os; os.abort()"], tmp_path, ESTIMATE).tool == "estimate"

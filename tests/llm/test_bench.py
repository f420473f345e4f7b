import json
import math
import os
import statistics
import subprocess
import sys

import pytest

from kopt.bench.scenario import Scenario
from kopt.bench.server import LoopbackServer
from kopt.bench.sweep import overlaps, sweep
from kopt.cli import execute
from kopt.commands.bench_table import as_text
from kopt.engine.pools.simulated import SimulatedWorkers, Timing
from tests.engine.processes import PATIENCE_S, wait_for

QUICK = ["bench", "--latency", "0.02", "--device-time", "0.002", "--duration", "0.3"]


def test_the_ideal_is_that_of_the_slowest_pool():
    assert Scenario().limits(16) == pytest.approx({"llm": 6.682, "device": 6.667}, abs=1e-3)


def test_latencies_have_the_promised_median_and_mean():
    server = LoopbackServer(median_s=2, sigma=0.6)
    latencies = [server._draw_latency() for _ in range(300)]
    assert statistics.median(latencies) == pytest.approx(2, rel=0.02)
    assert statistics.mean(latencies) == pytest.approx(2 * math.exp(0.18), rel=0.02)


@pytest.mark.anyio
async def test_overlaps_are_counted_for_each_device():
    workers = SimulatedWorkers()
    workers.timings.extend([Timing(0, "a", 0, 2), Timing(1, "a", 1, 3), Timing(0, "a", 2, 4), Timing(0, "a", 3, 5)])
    assert overlaps(workers) == 1


@pytest.mark.slow
def test_a_sweep_reports_every_loop_as_json(capsys):
    assert execute([*QUICK, "--concurrency", "4", "--revoked", "1", "--faults", "0.1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(row["loop"], row["concurrency"]) for row in rows] == [("pipeline", 4), ("barrier", 4), ("serial", 1)]
    assert list(rows[0]["stages"]) == ["breed", "propose", "screen", "compile", "measure", "select"]
    for row in rows:
        assert row["ideal_per_s"] == pytest.approx(4 / (0.02 * math.exp(0.18)))
        assert row["share_of_ideal"] == pytest.approx(row["candidates"] / row["seconds"] / row["ideal_per_s"])
        assert row["max_requests_in_flight"] <= row["concurrency"]
        assert row["overlapping_timings"] == 0


def test_a_strategy_that_ends_by_itself_is_measured_to_its_end():
    scenario = Scenario(latency_s=0, device_s=0, duration_s=3600, loops=False, strategy="analysis")
    [row] = sweep(scenario)
    assert row.stages["select"].jobs >= 4  # a seed and three stages
    assert row.ideal_per_s is None and "mean queue" in as_text(scenario, [row])


@pytest.mark.parametrize("flags", [["--revoked", "2"], ["--latency", "nan"], ["--faults", "2"], ["--strategy", "none"]])
def test_bad_flags_are_refused(flags):
    assert execute([*QUICK, *flags]) == 2


def test_sigterm_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "kopt", "bench", "--concurrency", "2", "--no-loops", "--duration", "600"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            wait_for(lambda: list(tmp_path.rglob("kopt.log")), process)
            process.terminate()
            assert process.wait(PATIENCE_S) == 130
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())

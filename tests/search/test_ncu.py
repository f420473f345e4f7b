import re
from pathlib import Path

import pytest

from kopt.config.search import DEFAULT_RULES, SearchSettings
from kopt.engine.search.strategies.early_exit import reason_to_skip
from kopt.hw.profilers import ncu
from kopt.records import Device

SAMPLE = Path(__file__).with_name("ncu-h100.csv").read_text()
HEADER = '"ID","Kernel Name","Grid Size","Metric Name","Metric Unit","Metric Value"\n'


def reading(launch, kernel, metric, unit, value):
    return f'"{launch}","{kernel}","(4, 2, 1)","{metric}","{unit}","{value}"\n'


@pytest.mark.parametrize("text", [SAMPLE, SAMPLE.replace("\n", "\r\n"), f'said "the program"\n{SAMPLE}done\n'])
def test_real_output(text):
    (row,) = ncu.parse(text).kernels
    assert row["name"] == "add"
    assert row["time_ms"] == pytest.approx(0.042304)
    assert row["launch__grid_size"] == 16384
    assert row["lts__t_sector_hit_rate.pct"] == 50.77
    assert "smsp__warp_issue_stalled_memory_dependency_per_warp_active.pct" not in row


def test_real_counters_skip_two_stages_and_run_the_third():
    profile, device, config = ncu.parse(SAMPLE), Device("cuda", "NVIDIA H100", units=132), SearchSettings()
    assert [bool(reason_to_skip(stage, profile, device, config)) for stage in config.stage_names] == [True, True, False]


def test_launches_are_joined_by_kernel_in_common_units():
    text = HEADER + "".join(
        [
            reading(0, "cold", "gpu__time_duration.sum", "usecond", "5"),
            reading(1, "hot", "gpu__time_duration.sum", "ms", "3"),
            reading(1, "hot", "hit.pct", "%", "100"),
            reading(1, "hot", "dram__bytes_read.sum", "Mbyte", "1.5"),
            reading(2, "hot", "gpu__time_duration.sum", "us", "1,000"),
            reading(2, "hot", "hit.pct", "%", "20"),
            reading(2, "hot", "dram__bytes_read.sum", "byte", "500,000"),
        ]
    )
    hot, cold = ncu.parse(text).kernels
    assert (hot["time_ms"], hot["launches"], hot["hit.pct"], hot["dram__bytes_read.sum"]) == (4, 2, 80, 2e6)
    assert cold == {"name": "cold", "time_ms": 0.005, "launches": 1, "launch__grid_size": 8}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "denies"),
        ("==WARNING== Note: unmodified clocks\n==WARNING== No kernels were profiled.\n", "No kernels were profiled"),
        (HEADER + reading(0, "k", "hit.pct", "", "n/a"), "no counters"),
        ("", "no counters"),
    ],
)
def test_missing_counters_are_explained(text, why):
    with pytest.raises(ncu.NoCounters, match=why):
        ncu.parse(text)


def test_the_command_asks_for_every_metric_of_the_rules_on_the_named_kernels():
    line = ncu.command(["python", "job.py"], ["mm", "add"], extra=["mine.sum"])
    options = dict(zip(line[1::2], line[2::2], strict=False))
    needed = set(re.findall(r"\w+__[\w.]+", " ".join(DEFAULT_RULES.values())))
    assert needed | {"launch__grid_size", "mine.sum"} <= set(options["--metrics"].split(","))
    assert (options["--clock-control"], options["--profile-from-start"]) == ("none", "off")
    assert options["--kernel-name"] == "regex:^(mm|add)$"
    assert line[-2:] == ["python", "job.py"]


def test_the_rtx_50_is_asked_for_dram_bytes_by_its_own_names_and_read_by_the_usual_ones():
    line = " ".join(ncu.command(["job"], [], arch="sm_120"))
    assert "dram__bytes_op_read.sum" in line and "dram__bytes_read.sum" not in line
    assert "dram__bytes_op" not in " ".join(ncu.command(["job"], [], arch="sm_100"))
    output = HEADER + reading(0, "hot", "dram__bytes_op_read.sum", "byte", "64")
    assert ncu.parse(output).kernels[0]["dram__bytes_read.sum"] == 64

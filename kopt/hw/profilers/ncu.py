"""Runs Nsight Compute's command line, and reads what it prints."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kopt.records import Profile

if TYPE_CHECKING:
    import pandas as pd

_DURATION = "gpu__time_duration.sum"
_STALLS = ("long_scoreboard", "short_scoreboard", "barrier", "math_pipe_throttle", "mio_throttle")
METRICS = (
    _DURATION,
    "launch__grid_size",
    "launch__block_size",
    "launch__registers_per_thread",
    "launch__shared_mem_per_block_dynamic",
    "launch__waves_per_multiprocessor",
    "launch__occupancy_limit_registers",
    "launch__occupancy_limit_shared_mem",
    "sm__maximum_warps_per_active_cycle_pct",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "lts__t_sector_hit_rate.pct",
    "l1tex__t_sector_hit_rate.pct",
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct",
    *(f"smsp__warp_issue_stalled_{stall}_per_warp_active.pct" for stall in _STALLS),
)

# What the RTX 50 and its kin call them. Profiles keep the usual names, so that rules and prompts need know no other.
_SM_120_NAMES = {"dram__bytes_read.sum": "dram__bytes_op_read.sum", "dram__bytes_write.sum": "dram__bytes_op_write.sum"}

_MOST_LAUNCHES = 64  # each is replayed once for every group of counters
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
_MILLISECONDS |= {f"{unit[:-1]}second": scale for unit, scale in _MILLISECONDS.items()}
_BYTES = {"Kbyte": 1e3, "Mbyte": 1e6, "Gbyte": 1e9, "Tbyte": 1e12}
_DENIED = re.compile(r"ERR_NVGPUCTRPERM|permission to access.*counters|driver resource was unavailable", re.IGNORECASE)


class NoCounters(Exception):
    """ncu gave none. The message says why, for a profile's note."""


def find() -> str | None:
    """The `ncu` program, on the PATH or in a CUDA toolkit."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes if home)]
    return shutil.which("ncu", path=os.pathsep.join(folders))


def command(
    argv: Sequence[str], kernels: Iterable[str], *, arch: str = "", program: str = "ncu", extra: Iterable[str] = ()
) -> list[str]:
    """Profile these kernels between the `cudaProfilerStart` and `cudaProfilerStop` that `argv` calls after warm-up.

    `extra` names further metrics, such as those of a user's rules.
    """
    names = "|".join(map(re.escape, dict.fromkeys(kernels)))
    renamed = _SM_120_NAMES if arch.startswith("sm_12") else {}
    return [
        program,
        *("--clock-control", "none"),  # locking the clocks needs privileges, and would change a shared GPU
        *("--profile-from-start", "off"),
        *("--print-units", "base"),
        *("--launch-count", str(_MOST_LAUNCHES)),
        *("--metrics", ",".join(dict.fromkeys(renamed.get(metric, metric) for metric in (*METRICS, *extra)))),
        *(("--kernel-name", f"regex:^({names})$") if names else ()),
        "--csv",
        *argv,
    ]


def parse(output: str) -> Profile:
    """A row a kernel, hottest first, from ncu's stdout and stderr. Raises `NoCounters`.

    Over a kernel's launches, `.sum` metrics add up, and the others are averaged by time. Sizes are in bytes.
    """
    readings = _readings(output)
    launches = readings.pivot_table(index=["Kernel Name", "ID"], columns="Metric Name", values="value")
    if "launch__grid_size" not in launches and "Grid Size" in readings:
        launches["launch__grid_size"] = readings.groupby(["Kernel Name", "ID"])["Grid Size"].first().map(_blocks)
    rows = [_row(str(name), group) for name, group in launches.groupby(level="Kernel Name")]
    return Profile("ncu", tuple(sorted(rows, key=lambda row: -float(row["time_ms"]))))


def _readings(output: str) -> pd.DataFrame:
    import pandas as pd

    # ncu's own messages and the program's output share the stream.
    lines = [line for line in output.splitlines() if re.match(r'"(ID|\d+)",', line)]
    if not lines or '"Metric Value"' not in lines[0]:
        raise NoCounters(_explain(output))
    table = pd.read_csv(io.StringIO("\n".join(lines)), dtype=str, keep_default_na=False, on_bad_lines="skip")
    table["Metric Name"] = table["Metric Name"].replace({new: usual for usual, new in _SM_120_NAMES.items()})
    numbers = pd.to_numeric(table["Metric Value"].str.replace(",", ""), errors="coerce")
    units = table["Metric Unit"].fillna("").str.split("/").str[0]
    table["value"] = numbers * units.map(_MILLISECONDS | _BYTES).fillna(1.0)
    table = table.dropna(subset="value")
    if table.empty:
        raise NoCounters(_explain(output))
    return table


def _row(name: str, launches: pd.DataFrame) -> dict[str, float | str]:
    times = launches[_DURATION].fillna(0) if _DURATION in launches else launches.iloc[:, 0].fillna(0) * 0
    row: dict[str, float | str] = {"name": name, "time_ms": float(times.sum()), "launches": float(len(launches))}
    for metric, values in launches.drop(columns=_DURATION, errors="ignore").items():
        known = values.dropna()
        if known.empty:
            continue
        weights = times[known.index]
        mean = (known * weights).sum() / weights.sum() if weights.sum() > 0 else known.mean()
        row[str(metric)] = round(float(known.sum() if str(metric).endswith(".sum") else mean), 6)
    return row


def _blocks(grid: str) -> float:
    count = 1.0
    for extent in re.findall(r"\d+", grid):
        count *= int(extent)
    return count


def _explain(output: str) -> str:
    if _DENIED.search(output):
        return "this host denies ncu the GPU's performance counters, or another program holds them"
    complaints = re.findall(r"^==(?:ERROR|WARNING)== (?!Note)(.*)", output, re.MULTILINE)
    return f"ncu gave no counters: {complaints[0].strip()}" if complaints else "ncu gave no counters"

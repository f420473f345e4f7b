"""What the benchmarks of whole suites share: a campaign with no key, and its results as a Markdown table."""

import argparse
import json
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kopt.store import read_campaign

STANDALONE = Path(__file__).with_name("standalone.py")
NO_TRITON = "Inductor writes no Triton kernel"


def optimise(tasks: list[Path], out: Path, options: argparse.Namespace, *flags: str) -> list[dict]:
    command = [sys.executable, "-m", "kopt", "run", *map(str, tasks), "--out", str(out), "--proposer", "builtin"]
    command += ["--library", "off", *flags]
    command += ["--time-limit", str(options.time_limit), "--device", options.device]
    # Ctrl-C reaches kopt too, which then audits what it has and writes its reports.
    usual = signal.signal(signal.SIGINT, lambda *_: None)
    subprocess.run(command, stdout=sys.stderr, check=False)
    signal.signal(signal.SIGINT, usual)
    return reports_in(out)


def reports_in(out: Path) -> list[dict]:
    reports = []
    with read_campaign(out) as campaign:
        for task in campaign.tasks():
            folder = out / task.record().name
            report = json.loads((folder / "optimization_report.json").read_text())
            seeds = [trial for trial in task.trials() if "compiler" in trial.origin]
            only_libraries = not seeds and any(NO_TRITON in note for note in report["notes"])
            report["compiler_seed"] = None if only_libraries else any(trial.measurement for trial in seeds)
            winner = report["best"] and report["best"]["trial"]
            report["seed"] = min(task.lineage(winner), key=lambda trial: trial.number).origin if winner else "baseline"
            reports.append(report | {"folder": str(folder)})
    return reports


def runs_alone(report: dict) -> bool:
    command = [sys.executable, str(STANDALONE), report["folder"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    print(report["task"], (result.stdout + result.stderr).strip()[-400:], file=sys.stderr)
    return result.returncode == 0


def over_strongest(report: dict) -> str:
    if report["standing"] == "unmeasured":
        return "unmeasured"
    low, high = report["interval"]
    return f"{report['speedup']['strongest']:.2f} ({low:.2f} to {high:.2f})"


def print_table(reports: list[dict], label: Callable[[dict], str]) -> None:
    print("| Task | ms | Over eager | Over the strongest | Strongest | Error | The winner's seed | Trials |")
    print("|---|--:|--:|--:|---|--:|---|--:|")
    for report in reports:
        if report["status"] != "done":
            print(f"| {label(report)} | | | | | | {report['status']}: {report['detail']} | |")
            continue
        best, speedup = report["best"], report["speedup"]
        print(
            f"| {label(report)} | {best['latency_ms']:.3g} | {speedup['eager']:.2f} | {over_strongest(report)} "
            f"| {report['strongest_baseline']} | {best['error']:.1e} | `{report['seed']}` "
            f"| {report['trials']['total']} |"
        )
    done = [report for report in reports if report["status"] == "done"]
    measured = [report for report in done if report["standing"] != "unmeasured"]
    for over in ("eager", "strongest") if measured else ():
        speedups = [report["speedup"][over] for report in measured]
        print(f"\nOver {over}: geometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")
    seeded = [report["compiler_seed"] for report in done if report["compiler_seed"] is not None]
    print(f"\nInductor writes Triton for {len(seeded)} tasks; a seed of it was accepted on {sum(seeded)}.", flush=True)


def check_alone(reports: list[dict], at_once: int) -> None:
    """Runs every exported file beside its original, in a process that cannot import kopt."""
    if at_once:
        done = [report for report in reports if report["status"] == "done"]
        with ThreadPoolExecutor(at_once) as threads:
            print(f"\n{sum(threads.map(runs_alone, done))} of {len(done)} exported files ran without kopt, and agreed.")


def parser_for(description: str, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--time-limit", type=float, default=45)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=_new_folder, default=out)
    parser.add_argument("--standalone", type=int, default=2, metavar="N", help="files checked at once; 0 checks none")
    return parser


def _new_folder(name: str) -> Path:
    if Path(name).exists():
        raise argparse.ArgumentTypeError(f"{name} exists, and a resumed campaign would have had more time")
    return Path(name)

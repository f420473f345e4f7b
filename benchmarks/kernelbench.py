"""Runs kopt, with no key, on tasks from a KernelBench checkout, and prints a Markdown table.

    python benchmarks/kernelbench.py PATH --draw 12 --levels 1,2,3 --time-limit 45
    python benchmarks/kernelbench.py PATH 3/39 3/41 --time-limit 30

A draw is seeded, and a task leaves it only by being unfit to judge, in which case the next one takes its place.
Every exported file is then run in a process that cannot import kopt, beside the original.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kopt.store import read_campaign

STANDALONE = Path(__file__).with_name("standalone.py")
NO_TRITON = "Inductor writes no Triton kernel"


def tasks_of(root: Path, level: str) -> list[Path]:
    folder = next(
        (path for path in (root / f"level{level}", root / "KernelBench" / f"level{level}") if path.is_dir()), None
    )
    if folder is None:
        sys.exit(f"{root} has no folder level{level}; pass the path of a KernelBench checkout")
    return sorted(folder.glob("*.py"), key=lambda path: int(path.stem.split("_")[0]))


def named(root: Path, name: str) -> Path:
    level, number = name.split("/")
    return next(path for path in tasks_of(root, level) if path.stem.split("_")[0] == number)


def optimise(tasks: list[Path], out: Path, options: argparse.Namespace) -> list[dict]:
    command = [sys.executable, "-m", "kopt", "run", *map(str, tasks), "--out", str(out), "--proposer", "builtin"]
    command += ["--library", "off"]
    command += ["--time-limit", str(options.time_limit), "--device", options.device]
    subprocess.run(command, stdout=sys.stderr, check=False)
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


def label(report: dict) -> str:
    path = Path(report["path"])
    return f"{path.parent.name[-1]}/{' '.join(path.stem.replace('_', ' ').split())}"


def print_table(reports: list[dict]) -> None:
    print("| Task | ms | Over eager | Over the strongest | Strongest | Error | The winner's seed | Trials |")
    print("|---|--:|--:|--:|---|--:|---|--:|")
    for report in reports:
        if report["status"] != "done":
            print(f"| {label(report)} | | | | | | {report['status']}: {report['detail']} | |")
            continue
        best, speedup = report["best"], report["speedup"]
        print(
            f"| {label(report)} | {best['latency_ms']:.3g} | {speedup['eager']:.2f} | {speedup['strongest']:.2f} "
            f"| {report['strongest_baseline']} | {best['error']:.1e} | `{report['seed']}` "
            f"| {report['trials']['total']} |"
        )
    done = [report for report in reports if report["status"] == "done"]
    for over in ("eager", "strongest") if done else ():
        speedups = [report["speedup"][over] for report in done]
        print(f"\nOver {over}: geometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")
    seeded = [report["compiler_seed"] for report in done if report["compiler_seed"] is not None]
    print(f"\nInductor writes Triton for {len(seeded)} tasks; a seed of it was accepted on {sum(seeded)}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("tasks", nargs="*", help="LEVEL/NUMBER")
    parser.add_argument("--draw", type=int, default=0, help="how many fit tasks to draw at random")
    parser.add_argument("--levels", default="1,2,3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=45)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("runs/kernelbench"))
    parser.add_argument("--standalone", type=int, default=2, metavar="N", help="files checked at once; 0 checks none")
    options = parser.parse_args()
    if options.out.exists():
        sys.exit(f"{options.out} exists, and a resumed campaign would have had more time; choose another --out")

    fixed = [named(options.path, name) for name in options.tasks]
    deck = [task for level in options.levels.split(",") for task in tasks_of(options.path, level) if task not in fixed]
    random.Random(options.seed).shuffle(deck)
    reports: list[dict] = []
    missing, batch = options.draw, 0
    while fixed or (missing and deck):
        drawn, deck, batch = deck[:missing], deck[missing:], batch + 1
        results = optimise(fixed + drawn, options.out / f"batch{batch}", options)
        missing = sum(
            report["status"] == "unfit" and Path(report["path"]).name in {task.name for task in drawn}
            for report in results
        )
        reports, fixed = reports + results, []
    print_table(reports)
    if options.standalone:
        done = [report for report in reports if report["status"] == "done"]
        with ThreadPoolExecutor(options.standalone) as threads:
            print(f"\n{sum(threads.map(runs_alone, done))} of {len(done)} exported files ran without kopt, and agreed.")


if __name__ == "__main__":
    main()

"""Runs kopt, with no key, on unchanged files of TritonBench's TritonBench_G_v1, and prints a Markdown table.

    python benchmarks/tritonbench.py PATH --draw 20 --positions odd --time-limit 10
    python benchmarks/tritonbench.py PATH add_value flash_attn

A draw is seeded, and no file leaves it. kopt is developed on the files at even positions of the sorted names, so
those at odd positions are the fair test. A file has reached a search if the judge has accepted a trial of it,
and it has something to tune.
"""

import random
import statistics
import sys
import time
from pathlib import Path

from suites import optimise, parser_for

FOLDER = "TritonBench_G_v1"
POSITIONS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


def folder_in(root: Path) -> Path:
    folders = (root / "data" / FOLDER, root / FOLDER, root.absolute().with_name(FOLDER))
    return next((each for each in folders if each.is_dir()), None) or sys.exit(f"{root} has no folder {FOLDER}")


def reached_a_search(report: dict) -> bool:
    return report["trials"]["accepted"] > 0 and not any("nothing to tune" in note for note in report["notes"])


def print_table(reports: list[dict]) -> None:
    searched = list(filter(reached_a_search, reports))
    timed = [report for report in searched if report["status"] == "done"]
    print("| File | Original, ms | Over the original | Standing | Trials | Accepted |")
    print("|---|--:|--:|---|--:|--:|")
    for report in timed:
        print(
            f"| {report['task']} | {report['baselines_ms']['original']:.3g} | {report['speedup']['original']:.2f} "
            f"| {report['standing']} | {report['trials']['total']} | {report['trials']['accepted']} |"
        )
    for report in (report for report in reports if report not in timed):
        how = "had no result" if report in searched else "reached no search"
        print(f"\n{report['task']} {how} ({report['status']}): {report['detail'] or ' '.join(report['notes'])}")
    print(f"\n{len(searched)} of {len(reports)} files reached a search.")
    if speedups := [report["speedup"]["original"] for report in timed]:
        wins = sum(report["standing"] == "faster" for report in timed)
        print(
            f"Over the original, on the {len(timed)} with a result: geometric mean "
            f"{statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}; {wins} shown to be faster."
        )


def main() -> None:
    parser = parser_for(__doc__, "runs/tritonbench")
    parser.add_argument("path", type=Path)
    parser.add_argument("files", nargs="*", help="names, without .py")
    parser.add_argument("--draw", type=int, default=0, help="how many files to draw at random")
    parser.add_argument("--positions", choices=POSITIONS, default="all", help="which of the sorted names, from 0")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overlap", type=int, help="files at once; by default as many as kopt takes")
    parser.set_defaults(time_limit=10)
    options = parser.parse_args()

    folder = folder_in(options.path)
    files = [folder / f"{name}.py" for name in options.files]
    deck = [file for file in sorted(folder.glob("*.py"))[POSITIONS[options.positions]] if file not in files]
    if not 0 <= options.draw <= len(deck) or not (files or options.draw):
        parser.error(f"name some files, or pass --draw with a number from 1 to {len(deck)}")
    files += random.Random(options.seed).sample(deck, options.draw)
    began = time.monotonic()
    reports = optimise(
        files, options.out, options, *(["--set", f"overlap={options.overlap}"] if options.overlap else [])
    )
    print_table(reports)
    print(f"The campaign took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()

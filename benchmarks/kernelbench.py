"""Runs kopt, with no key, on tasks from a KernelBench checkout, and prints a Markdown table.

    python benchmarks/kernelbench.py PATH --draw 12 --levels 1,2,3 --time-limit 45
    python benchmarks/kernelbench.py PATH 3/39 3/41 --time-limit 30

A draw is seeded, and a task leaves it only by being unfit to judge, in which case the next one takes its place.
Every exported file is then run in a process that cannot import kopt, beside the original.
"""

import random
import sys
from pathlib import Path

from suites import check_alone, optimise, parser_for, print_table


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


def label(report: dict) -> str:
    path = Path(report["path"])
    return f"{path.parent.name[-1]}/{' '.join(path.stem.replace('_', ' ').split())}"


def main() -> None:
    parser = parser_for(__doc__, "runs/kernelbench")
    parser.add_argument("path", type=Path)
    parser.add_argument("tasks", nargs="*", help="LEVEL/NUMBER")
    parser.add_argument("--draw", type=int, default=0, help="how many fit tasks to draw at random")
    parser.add_argument("--levels", default="1,2,3")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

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
    print_table(reports, label)
    check_alone(reports, options.standalone)


if __name__ == "__main__":
    main()

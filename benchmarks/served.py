"""Runs kopt, with no key, on 16-bit workloads of the kinds that people serve, and prints a table for each folder.

    python benchmarks/served.py
    python benchmarks/served.py benchmarks/tasks/bert_padded.py --time-limit 120

The recipes were tuned on the tasks in tasks/, and not on those in held_out/. They need transformers and torchvision.
"""

from pathlib import Path

from suites import check_alone, optimise, parser_for, print_table

FOLDERS = [Path(__file__).with_name(name) for name in ("tasks", "held_out")]


def main() -> None:
    parser = parser_for(__doc__, "runs/served")
    parser.add_argument("tasks", nargs="*", type=Path, default=FOLDERS, help="files or folders")
    options = parser.parse_args()
    reports = optimise(options.tasks, options.out, options)
    for folder in dict.fromkeys(Path(report["path"]).parent for report in reports):
        print(f"\n{folder.name}\n")
        print_table([each for each in reports if Path(each["path"]).parent == folder], lambda each: each["task"])
    check_alone(reports, options.standalone)


if __name__ == "__main__":
    main()

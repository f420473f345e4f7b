"""Runs kopt, with no key, on training steps, and prints the audited time and peak memory of each.

    python benchmarks/training.py
    python benchmarks/training.py benchmarks/training/fp32_block.py --time-limit 120

Where liger-kernel is installed, the language model's exported file is then timed beside it. It needs transformers.
`benchmarks/adamw.py` compares the losses of a whole training run.
"""

import importlib.util
import statistics
import time
from pathlib import Path

from suites import optimise, parser_for, print_table

HERE = Path(__file__).parent
LANGUAGE_MODEL = HERE / "training" / "language_model.py"
TASKS = [LANGUAGE_MODEL, HERE / "training" / "fp32_block.py", HERE / "tasks" / "selective_scan.py"]
ROUNDS = 30


def print_memory(reports: list[dict]) -> None:
    print("\n| Task | Way | ms | Peak over the weights, MiB | kopt's speed-up | kopt's share of the memory |")
    print("|---|---|--:|--:|--:|--:|")
    for report in (each for each in reports if each["status"] == "done" and each["peak_bytes"]):
        ms, peak = report["best"]["latency_ms"], report["peak_bytes"]
        print(f"| {report['task']} | kopt | {ms:.3g} | {peak / 2**20:.0f} | | |")
        for name, theirs in report["baselines_bytes"].items():
            if their_ms := report["baselines_ms"].get(name):
                shares = f"{their_ms / ms:.2f} | {peak / theirs:.0%}"
                print(f"| | {name} | {their_ms:.3g} | {theirs / 2**20:.0f} | {shares} |", flush=True)


def beside_liger(folder: Path) -> None:
    """Steps of `loss.backward()`, in this process."""
    import torch
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from standalone import build, load

    task, best = load("task", LANGUAGE_MODEL), load("best_operator", folder / "best_operator.py")
    with torch.device("cuda"):
        models, inputs = {"eager": build(task.Model, task), "kopt": build(best.ModelNew, task)}, task.get_inputs()

    def step(model: torch.nn.Module) -> tuple[float, int, float]:
        model.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, started = torch.cuda.memory_allocated(), time.perf_counter()
        loss = model(*inputs)
        loss.backward()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started), torch.cuda.max_memory_allocated() - before, loss.item()

    samples = {name: [step(model) for _ in range(ROUNDS)] for name, model in models.items()}
    apply_liger_kernel_to_llama(model=models["eager"].llama)  # last, since it also patches the library
    samples["Liger"] = [step(models["eager"]) for _ in range(ROUNDS)]
    print("\n| Way | ms | Peak over the weights, MiB | Loss |\n|---|--:|--:|--:|")
    for name, steps in samples.items():
        ms, peak, loss = (statistics.median(column) for column in zip(*steps, strict=True))
        print(f"| {name} | {ms:.3g} | {peak / 2**20:.0f} | {loss:.4f} |")


def main() -> None:
    parser = parser_for(__doc__, "runs/training")
    parser.add_argument("tasks", nargs="*", type=Path, default=TASKS)
    options = parser.parse_args()
    reports = optimise(options.tasks, options.out, options, "--backward")
    print_table(reports, lambda report: report["task"])
    print_memory(reports)
    for report in reports:
        is_wanted = report["task"] == LANGUAGE_MODEL.stem and report["status"] == "done"
        if is_wanted and importlib.util.find_spec("liger_kernel"):
            beside_liger(Path(report["folder"]))


if __name__ == "__main__":
    main()

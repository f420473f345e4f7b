"""Runs kopt, with no key, on training steps, and prints the audited time and peak memory of each as it ends.

    python benchmarks/training.py
    python benchmarks/training.py benchmarks/training/fp32_block.py --time-limit 120

Where liger-kernel is installed, the language model's exported file is then timed beside it. That task needs
transformers, and about 30 GB on the GPU. `benchmarks/adamw.py` compares the losses of a whole training run.
"""

import importlib.util
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from suites import optimise, parser_for, print_table

from kopt import InputError
from kopt.store import TaskRecord, read_campaign

HERE = Path(__file__).parent
LANGUAGE_MODEL = HERE / "training" / "language_model.py"
TASKS = [LANGUAGE_MODEL, HERE / "training" / "fp32_block.py", HERE / "tasks" / "selective_scan.py"]
ROUNDS = 30


def finished(out: Path) -> list[TaskRecord]:
    with suppress(InputError), read_campaign(out) as campaign:  # at first there is none
        return [record for task in campaign.tasks() if (record := task.record()).status == "done"]
    return []


def print_figures(record: TaskRecord) -> None:
    if not (audit := record.winner.audit):
        return
    print(f"\n{record.name}: `{record.winner.origin}`, {audit.standing}, error {audit.error:.1e}\n")
    print("| Way | ms | Peak over the weights, MiB | kopt's speed-up | kopt's share of the memory |")
    print("|---|--:|--:|--:|--:|")
    print(f"| kopt | {audit.latency_ms:.4g} | {audit.peak_bytes / 2**20:.0f} | | |")
    for name, ms in audit.baselines_ms.items():
        peak = audit.baselines_bytes.get(name) or float("nan")
        shares = f"{ms / audit.latency_ms:.2f} | {audit.peak_bytes / peak:.0%}"
        print(f"| {name} | {ms:.4g} | {peak / 2**20:.0f} | {shares} |", flush=True)


def follow(out: Path, is_over: threading.Event) -> set[str]:
    """Prints each task's figures as it ends, and returns their names."""
    shown, is_last = set(), False
    while not is_last:
        is_last = is_over.wait(3)
        for record in (each for each in finished(out) if each.name not in shown):
            shown.add(record.name)
            print_figures(record)
    return shown


def beside_liger(folder: Path) -> None:
    """Steps of `loss.backward()`, in this process."""
    import torch
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from standalone import build, load

    task, best = load("task", LANGUAGE_MODEL), load("best_operator", folder / "best_operator.py")
    with torch.device("cuda"):
        original, fast, inputs = build(task.Model, task), build(best.ModelNew, task), task.get_inputs()

    def step(model: torch.nn.Module) -> tuple[float, int, float]:
        model.zero_grad()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, started = torch.cuda.memory_allocated(), time.perf_counter()
        loss = model(*inputs)
        loss.backward()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started), torch.cuda.max_memory_allocated() - before, loss.item()

    def print_row(name: str, model: torch.nn.Module) -> None:
        ms, peak, loss = map(statistics.median, zip(*(step(model) for _ in range(ROUNDS)), strict=True))
        print(f"| {name} | {ms:.4g} | {peak / 2**20:.0f} | {loss:.4f} |", flush=True)

    print("\n| Way | ms | Peak over the weights, MiB | Loss |\n|---|--:|--:|--:|")
    print_row("eager", original)
    print_row("kopt", fast)
    apply_liger_kernel_to_llama(model=original.llama)  # last, since it also patches the library
    print_row("Liger", original)


def main() -> None:
    parser = parser_for(__doc__, "runs/training")
    parser.add_argument("tasks", nargs="*", type=Path, default=TASKS)
    options, is_over = parser.parse_args(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow, options.out, is_over)
        try:
            reports = optimise(options.tasks, options.out, options, "--backward")
        finally:
            is_over.set()
    shown = following.result()
    print()
    print_table(reports, lambda report: report["task"])
    if LANGUAGE_MODEL.stem in shown and options.device != "cpu" and importlib.util.find_spec("liger_kernel"):
        beside_liger(options.out / LANGUAGE_MODEL.stem)


if __name__ == "__main__":
    main()

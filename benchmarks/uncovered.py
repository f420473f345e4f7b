"""What an LLM adds on two modules that no recipe covers, and what the library keeps of it.

    python benchmarks/uncovered.py
    python benchmarks/uncovered.py pair_stack --steps first library

Each module has a campaign with no key and no library. Another runs with the first model-written replies in its mailbox,
and is resumed with the second ones too. The last step is a new campaign with no key, which has the library that this
one left. The results of all steps are then timed in turns, in one process. A step that is left out keeps its result
from an earlier run into `--out`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from standalone import build, load

import kopt

FOLDER = Path(__file__).with_suffix("")
STEPS = ("keyless", "first", "second", "library")
ROUNDS, CALLS = 40, 10


class FileTask:
    def __init__(self, device: str) -> None:
        self.device, self.task = device, load("task", FOLDER / "pair_stack.py")

    def optimise(self, settings: dict, kept: Path) -> dict:
        flags = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
        command = [sys.executable, "-m", "kopt", "run", self.task.__file__, "--json", "--device", self.device, *flags]
        [report] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["tasks"]
        shutil.copy(Path(settings["out"], "pair_stack/best_operator.py"), kept)
        return report

    def call_of(self, kept: Path | None):
        with torch.device(self.device):
            model, inputs = build(self.task.Model, self.task), self.task.get_inputs()
            if kept:
                model = build(load(kept.name, kept / "best_operator.py").ModelNew, self.task)
        return lambda: model(*inputs)


class LiveModule:
    def __init__(self, device: str) -> None:
        self.device, self.task = device, load("task", FOLDER / "relative_encoder.py")

    def optimise(self, settings: dict, kept: Path) -> dict:
        result = kopt.optimize(*self.task.encoder_and_inputs(self.device), progress=False, **settings)
        result.save(kept / "kernels")
        return result.report

    def call_of(self, kept: Path | None):
        model, args, kwargs = self.task.encoder_and_inputs(self.device)
        if kept:
            kopt.apply(model, kept / "kernels", strict=True)
            model(*args, **kwargs)
            if not kopt.stats(model).fast_calls:
                print(f"No kernel of {kept} runs: {kopt.stats(model).reasons}", flush=True)
        return lambda: model(*args, **kwargs).last_hidden_state


MODULES = {"pair_stack": FileTask, "relative_encoder": LiveModule}


def run_step(module: FileTask | LiveModule, step: str, out: Path, time_limit: float) -> None:
    settings = {"out": str(out / "campaign"), "library": str(out / "winners"), "strategy": "regions"}
    settings["time_limit"] = time_limit
    if step == "keyless":
        settings |= {"out": str(out / "alone"), "strategy": "auto", "library": "off"}
    elif step == "library":
        settings |= {"out": str(out / "later"), "strategy": "auto", "trials": 1}
    else:
        (box := out / "mailbox").mkdir(parents=True, exist_ok=True)
        for reply in FOLDER.glob(f"replies/*.{'[1]' if step == 'first' else '[12]'}.reply.md"):
            shutil.copy(reply, box)
        settings |= {"model": f"mailbox/{box}", "llm.deadline_s": 2}
    if step == "first":  # the next prompts need not wait for tuning, which goes on all the same
        settings["search.tune_trials"] = 0
    (kept := out / step).mkdir(parents=True)
    began = time.monotonic()
    report = module.optimise(settings, kept)
    (kept / "report.json").write_text(json.dumps(report))
    figures = {key: report[key] for key in ("best", "speedup", "trials")}
    print(out.name, step, f"took {time.monotonic() - began:.0f} s:", figures, file=sys.stderr, flush=True)


def least_ms(calls: dict, device: str) -> dict[str, float]:
    """The least mean of a few calls in a row."""
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            torch.get_device_module(device).synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            torch.get_device_module(device).synchronize()
            times[name] = min(times[name], (time.perf_counter() - began) / CALLS * 1e3)
    return times


@torch.no_grad()
def compare(module: FileTask | LiveModule, out: Path) -> None:
    calls = {step: module.call_of(out / step) for step in STEPS if (out / step / "report.json").exists()}
    wanted = module.call_of(None)().float()
    errors = {step: float(torch.dist(call().float(), wanted) / wanted.norm()) for step, call in calls.items()}
    times = least_ms(calls, module.device)
    lines = [
        "| Module | Step | ms | Over keyless | Audited, over the strongest | From eager's result | Origin | Replies |",
        "|---|---|--:|--:|--:|--:|---|--:|",
    ]
    for step, ms in times.items():
        report = json.loads((out / step / "report.json").read_text())
        gain = f"{times['keyless'] / ms:.2f}" if "keyless" in times else ""
        lines.append(
            f"| {out.name} | {step} | {ms:.3f} | {gain} | {report['speedup']['strongest']:.2f} | {errors[step]:.1e} "
            f"| `{report['best']['origin']}` | {report['llm']['calls']} |"
        )
    print(*lines, sep="\n", end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", metavar="MODULE", default=list(MODULES), help=" or ".join(MODULES))
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--time-limit", type=float, default=45, help="of each step")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default="runs/uncovered")
    options = parser.parse_args()
    for name in options.modules:
        if name not in MODULES:
            parser.error(f"{name} is not {' or '.join(MODULES)}")
        if done := [step for step in options.steps if (options.out / name / step).exists()]:
            parser.error(f"{options.out / name / done[0]} exists, and a step that ran again would have had more time")
    for name in options.modules:
        module, out = MODULES[name](options.device), options.out.absolute() / name
        for step in sorted(options.steps, key=STEPS.index):
            run_step(module, step, out, options.time_limit)
        compare(module, out)


if __name__ == "__main__":
    main()

"""Plans a task's seeds, and prints how much processor time each took to be ready.

    python benchmarks/plan_seeds.py benchmarks/tasks/bert_padded.py --target sm_90 --out seeds/

A GPU target needs a CUDA build of PyTorch, but no GPU. Its kernels then keep their first block sizes.
"""

import argparse
import itertools
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from kopt.hw import cpu
from kopt.judge.task import tasks
from kopt.records import Task
from kopt.records.target import target_of
from kopt.synth.absent_gpu import absent_gpu
from kopt.synth.planner import PLANS, Planner
from kopt.synth.training.planner import TrainingPlanner


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--target", default="cpu", help="cpu, or a GPU's architecture such as sm_90")
    parser.add_argument("--units", type=int, default=132, help="the GPU's multiprocessors")
    parser.add_argument("--plan", choices=PLANS, action="append")
    parser.add_argument("--backward", action="store_true", help="plan training seeds")
    parser.add_argument("--first", type=int, help="stop each plan after this many seeds")
    parser.add_argument("--out", type=Path, help="a folder for the seeds' files")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    if options.target == "cpu":
        cpu.activate()
        place = nullcontext(torch.device("cpu"))
    else:
        place = nullcontext(torch.device("cuda", 0))
        if not torch.cuda.is_available():
            place = absent_gpu(target_of(options.target), options.units)
    with place as device:
        for path, plan in itertools.product(options.tasks, options.plan or PLANS):
            loaded = tasks.load(
                Task(path.stem, str(path.resolve()), path.read_text(), backward=options.backward), device
            )
            started, count = time.process_time(), 0
            for seed in (TrainingPlanner if options.backward else Planner)(loaded, plan, nullcontext).seeds():
                kernels = f"{seed.source.count('_KNOBS = ')} tunable kernels" if seed.source else "no seed"
                print(
                    f"{path.stem} {time.process_time() - started:5.1f} s  {seed.origin}: {kernels}. {seed.note}",
                    flush=True,
                )
                if seed.source and options.out:
                    options.out.mkdir(parents=True, exist_ok=True)
                    options.out.joinpath(f"{path.stem}.{seed.origin[:150]}.py").write_text(seed.source)
                count += bool(seed.source)
                if count == options.first:
                    break


if __name__ == "__main__":
    main()

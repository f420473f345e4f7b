"""Trains a small Llama with AdamW from one start in three ways, and compares the losses step by step.

    python benchmarks/adamw.py --device cuda --dtype bfloat16
    python benchmarks/adamw.py --device cpu --dtype float32

The ways are the original, kopt's first seed for it, and the original in the next wider type. The last shows how far
rounding alone moves the loss. The seed is used even where a campaign would prefer a baseline. It needs transformers.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import torch
from standalone import build, load

import kopt
from kopt.hw import cpu
from kopt.judge.task import tasks
from kopt.records import Task
from kopt.synth.training.planner import TrainingPlanner

WORDS, BATCH, LENGTH = 1024, 4, 64
SMALL = f"""

def get_inputs():
    return [torch.randint({WORDS}, ({BATCH}, {LENGTH})) for _ in range(2)]


def get_init_inputs():
    return [256, 2, {WORDS}]
"""
WIDER = {"bfloat16": torch.float32, "float32": torch.float64}
ALLOWED = 3.0  # times the original's own distance from the wider run


def batches(count: int, device: torch.device) -> list[torch.Tensor]:
    """Each token decides the next, but for one in ten."""
    chance = torch.Generator().manual_seed(0)
    following = torch.randperm(WORDS, generator=chance)
    tokens = torch.randint(WORDS, (count, BATCH, LENGTH), generator=chance)
    for at in range(1, LENGTH):
        is_noise = torch.rand(count, BATCH, generator=chance) < 0.1
        tokens[..., at] = tokens[..., at].where(is_noise, following[tokens[..., at - 1]])
    return list(tokens.to(device))


def losses_of(model: torch.nn.Module, data: list[torch.Tensor]) -> torch.Tensor:
    optimiser, losses = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), []
    for tokens in data:
        optimiser.zero_grad()
        loss = model(tokens, tokens.clone())
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).double().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", choices=WIDER, default="bfloat16")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    if device.type == "cpu":
        cpu.activate()
    path = Path(__file__).with_name("training") / "language_model.py"
    source = path.read_text().replace("bfloat16", options.dtype) + SMALL
    with torch.no_grad():
        loaded = tasks.load(Task(path.stem, str(path), source, backward=True), device)
        seed = next(each for each in TrainingPlanner(loaded, "recipes").seeds() if each.source)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "seed.py").write_text(seed.source)
        file = load("seed", Path(folder, "seed.py"))
        with device:
            original, fast = build(file.Model, file), build(file.ModelNew, file)
        wide, data = copy.deepcopy(original).to(WIDER[options.dtype]), batches(options.steps, device)
        ours, theirs, exact = (losses_of(model, data) for model in (fast, original, wide))
    gap, rounding = ((each - exact).abs().mean().item() for each in (ours, theirs))
    print(f"{seed.origin} on {device}, {options.dtype}: {kopt.stats(fast).fast_calls} of {options.steps} steps ran it.")
    print(
        f"The loss falls from {theirs[0]:.4f} to {theirs[-1]:.4f}, and with kopt from {ours[0]:.4f} to {ours[-1]:.4f}."
    )
    print(f"Mean distance from the wider run: kopt {gap:.2e}, the original {rounding:.2e}.")
    print(f"Largest distance between kopt and the original: {(ours - theirs).abs().max():.2e}.")
    sys.exit(kopt.stats(fast).fast_calls != options.steps or not gap <= ALLOWED * rounding)


if __name__ == "__main__":
    main()

"""Optimise one block of a `transformers` model, swap it in, and compare the whole model's output.

    python benchmarks/transformers_block.py --model llama --time-limit 45

The model is built from a configuration, with random weights, so nothing is downloaded.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable

import torch
import transformers

import kopt

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def build(name: str, width: int) -> tuple[torch.nn.Module, torch.nn.ModuleList]:
    """The model, and its list of blocks."""
    sizes = {"vocab_size": 1000, "hidden_size": width, "num_hidden_layers": 4, "num_attention_heads": width // 64}
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=4 * width))
        return model, model.encoder.layer
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, intermediate_size=3 * width, use_cache=False))
    return model, model.layers


def record_call(block: torch.nn.Module, run: Callable[[], object]) -> tuple[tuple, dict]:
    calls = []
    with block.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True):
        run()
    return calls[0]


def median_ms(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """Timed in turns."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(30):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            getattr(torch, device).synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples[5:]) for name, samples in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=("llama", "bert"), default="llama")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--time-limit", type=float, default=45)
    parser.add_argument("--out")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, blocks = build(options.model, options.width)
    model.to(device, getattr(torch, options.dtype)).eval()
    example, unseen = torch.randint(1000, (2, options.batch, options.length), device=device)
    block, keys = blocks[1], list(model.state_dict())
    args, kwargs = record_call(block, lambda: model(example))
    expected = model(unseen).last_hidden_state.double()

    result = kopt.optimize(block, args, kwargs, time_limit=options.time_limit, out=options.out, library="off")

    blocks[1] = result.module
    warnings.filterwarnings("error", ".*runs its original code")  # the comparison must be of the fast path
    found = model(unseen).last_hidden_state.double()
    error = float((found - expected).norm() / expected.norm())
    calls = {"eager": lambda: block(*args, **kwargs), "kopt": lambda: result.module(*args, **kwargs)}
    figures = {name: result.report[name] for name in ("hardware", "best", "baselines_ms", "speedup", "trials")}
    print(json.dumps(figures | {"block_ms_here": median_ms(calls, device), "whole_model_error": error}, indent=2))
    if list(model.state_dict()) != keys or not error <= TOLERANCES[options.dtype]:
        raise SystemExit("the model changed when the block was swapped in")


if __name__ == "__main__":
    main()

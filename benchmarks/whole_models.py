"""Times whole models end to end, with saved kernels applied to a model built anew, beside what PyTorch offers.

    python benchmarks/whole_models.py encoder            # padded batches at shapes that were not among the examples
    python benchmarks/whole_models.py static             # generate() at Llama 3.2 1B's sizes, with the static cache
    python benchmarks/whole_models.py dynamic            # the same with the default cache
    python benchmarks/whole_models.py minilm             # on the CPU: pretrained, on real text
    python benchmarks/whole_models.py smollm             # on the CPU: pretrained, generating

Kernels are saved under --out. If they are there already, there is no search. The search has a process of its own, and
beside a GPU the baselines compile meanwhile.
"""

import argparse
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import kopt

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCS = Path(__file__).parent.parent / "docs"
QUESTIONS = [
    "What is a GPU?",
    "Explain in a few sentences why the sky is blue, and why sunsets are red.",
    "Write a Python function that reverses a string.",
    "Name three rivers in Europe, and say which countries each of them flows through.",
]

Run = Callable[[Any], list[torch.Tensor]]


@dataclass
class Workload:
    build: Callable[[], Any]
    examples: Run  # the calls that the search sees
    measured: Run  # other calls
    unit: str
    units: Callable[[list[torch.Tensor]], int]  # how many of them `measured` has made
    baselines: dict[str, Callable[[Any], Any]]  # each makes a rival of a model built anew


def plain(model: Any) -> Any:
    return model


def compiled(**options: Any) -> Callable[[Any], Any]:
    def compile_forward(model: Any) -> Any:
        model.forward = torch.compile(model.forward, dynamic=True, **options)
        return model

    return compile_forward


def embed(batches: list[dict[str, torch.Tensor]]) -> Run:
    """Results are copied for every contestant alike, as a CUDA graph overwrites its own."""
    return lambda model: [model(**batch).last_hidden_state.clone() for batch in batches]


def generate(prompts: list[torch.Tensor], **settings: Any) -> Run:
    def run(model: Any) -> list[torch.Tensor]:
        calls = (model.generate(ids, attention_mask=torch.ones_like(ids), **settings) for ids in prompts)
        return [tokens[0, ids.shape[1] :] for tokens, ids in zip(calls, prompts, strict=True)]

    return run


def count_tokens(results: list[torch.Tensor]) -> int:
    return sum(map(len, results))


def with_random_weights(kind: type, config: Any, device: str, dtype: torch.dtype) -> Callable[[], Any]:
    def build() -> Any:
        torch.manual_seed(0)
        with torch.device(device):
            return kind._from_config(config, dtype=dtype).eval()

    return build


def encoder(options: argparse.Namespace) -> Workload:
    config = transformers.BertConfig(
        hidden_size=512, num_hidden_layers=options.layers or 6, num_attention_heads=8, intermediate_size=2048
    )
    shapes = [(rows, length) for rows in range(1, 25) for length in range(6, 201)]

    def batch(rows: int, length: int) -> dict[str, torch.Tensor]:
        lengths = torch.randint(3, length + 1, (rows, 1))
        lengths[torch.randint(rows, ())] = length  # a tokeniser pads to the longest
        mask = (torch.arange(length) < lengths).long()
        tensors = {"input_ids": torch.randint(1, config.vocab_size, (rows, length)) * mask, "attention_mask": mask}
        return {name: tensor.to(options.device) for name, tensor in tensors.items()}

    batches = [batch(*shape) for shape in random.Random(0).sample(shapes, 24 + options.batches)]
    build = with_random_weights(transformers.BertModel, config, options.device, torch.float16)
    baselines = {"eager": plain, "dynamic": compiled(), "reduce_overhead": compiled(mode="reduce-overhead")}
    return Workload(build, embed(batches[:24]), embed(batches[24:]), "batch", len, baselines)


def llama(options: argparse.Namespace) -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=options.layers or 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
    )
    prompts = [torch.randint(config.vocab_size, (1, length), device=options.device) for length in (20, 57, 32, 45)]
    settings = {"do_sample": False, "pad_token_id": 0}
    settings |= {"cache_implementation": "static"} if options.workload == "static" else {}

    examples = generate(prompts[:2], max_new_tokens=12, **settings)
    measured = generate(prompts[2:], max_new_tokens=options.tokens, **settings)
    build = with_random_weights(transformers.LlamaForCausalLM, config, options.device, torch.bfloat16)
    # With the static cache on a GPU, generate() compiles the model itself.
    baselines = {"compiled_static_cache" if options.workload == "static" else "eager": plain}
    return Workload(build, examples, measured, "token", count_tokens, baselines)


def minilm(options: argparse.Namespace) -> Workload:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    text = " ".join(path.read_text(encoding="utf-8") for path in sorted(DOCS.glob("*.md")))
    sentences = [each for each in re.split(r"(?<=\.)\s+", text) if "|" not in each and "`" not in each]
    chance = random.Random(0)
    texts = (chance.sample(sentences, chance.randint(1, 16)) for _ in range(16 + options.batches))
    batches = [
        dict(tokenizer(each, padding=True, truncation=True, max_length=128, return_tensors="pt")) for each in texts
    ]

    def build() -> Any:
        return transformers.AutoModel.from_pretrained(MINILM)

    baselines = {"eager": plain, "dynamic": compiled()}
    return Workload(build, embed(batches[:16]), embed(batches[16:]), "batch", len, baselines)


def smollm(options: argparse.Namespace) -> Workload:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        for chat in chats
    ]

    def build() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    examples = generate(prompts[:2], do_sample=False, max_new_tokens=16)
    measured = generate(prompts[2:], do_sample=False, max_new_tokens=options.tokens)
    return Workload(build, examples, measured, "token", count_tokens, {"eager": plain, "dynamic": compiled()})


WORKLOADS = {"encoder": encoder, "static": llama, "dynamic": llama, "minilm": minilm, "smollm": smollm}


def timed(run: Run, model: Any) -> tuple[list[torch.Tensor], float]:
    wait = torch.cuda.synchronize if model.device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    results = run(model)
    wait()
    return results, 1e3 * (time.perf_counter() - started)


def agreement(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> dict[str, float]:
    pairs = list(zip(found, wanted, strict=True))
    if wanted[0].is_floating_point():
        return {"worst_error": max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs)}
    # With random weights the best two tokens are often a rounding apart, and all that follows such a choice differs.
    same = sum(int((a[: len(b)] == b[: len(a)]).cumprod(0).sum()) for a, b in pairs)
    return {"tokens": count_tokens(wanted), "tokens_before_a_difference": same}


def say(**figures: Any) -> dict[str, Any]:
    print(json.dumps(figures), flush=True)
    return figures


def search(workload: Workload, out: Path, kernels: Path, **budget: Any) -> dict[str, Any]:
    started = time.monotonic()
    settings = {**budget, "out": out / "campaign", "library": "off", "compare": False}
    result = kopt.optimize_model(workload.build(), workload.examples, **settings)
    result.save(kernels)
    return say(search_s=time.monotonic() - started, examples_over_eager=result.speedup_over_eager)


def warmed(workload: Workload, name: str, make: Callable[[Any], Any]) -> Any:
    """A contestant on a model built anew. The first pass compiles, and CUDA graphs are recorded by the third."""
    model = make(workload.build())
    turns = (timed(workload.measured, model) for _ in range(3 if model.device.type == "cuda" else 1))
    say(warming=name, ms_by_pass=[round(ms / workload.units(results), 3) for results, ms in turns])
    return model


def contestants(workload: Workload, kernels: Path, searching: list[str], is_beside: bool) -> dict[str, Any]:
    """`searching` is the command that makes the kernels, if they are not there yet."""
    with subprocess.Popen(searching) if not kernels.exists() else contextlib.nullcontext() as process:
        if process and not is_beside:
            process.wait()
        baselines = {name: warmed(workload, name, make) for name, make in workload.baselines.items()}
    if process and process.returncode:
        sys.exit(process.returncode)
    return {"kopt": warmed(workload, "kopt", lambda model: kopt.apply(model, kernels)), **baselines}


def measure(workload: Workload, models: dict[str, Any], rounds: int) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in models}
    results = {}
    for _ in range(rounds):
        for name, model in models.items():
            results[name], ms = timed(workload.measured, model)
            times[name].append(ms / workload.units(results[name]))
        say(round={name: round(each[-1], 3) for name, each in times.items()})
    medians = {name: statistics.median(each) for name, each in times.items()}
    baselines = [name for name in models if name != "kopt"]
    stats, strongest = kopt.stats(models["kopt"]), min(baselines, key=medians.__getitem__)
    ratios = [theirs / ours for theirs, ours in zip(times[strongest], times["kopt"], strict=True)]
    return say(
        **{f"ms_per_{workload.unit}": medians},
        speedup=medians[strongest] / medians["kopt"],
        over=strongest,
        speedup_by_round=[min(ratios), max(ratios)],
        fast_share=stats.fast_calls / (stats.fast_calls + stats.fallback_calls),
        calls=asdict(stats),
        agreement=agreement(results["kopt"], results[baselines[0]]),
    )


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--out", type=Path, help="default: runs/whole_models/WORKLOAD")
    parser.add_argument("--kernels", type=Path, help="default: OUT/kernels")
    parser.add_argument("--time-limit", type=float, default=60)
    parser.add_argument("--trials", type=int, help="for each graph; 1 takes the first seed")
    parser.add_argument("--search-only", action="store_true", help="save the kernels, and time nothing")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="of random weights")
    parser.add_argument("--layers", type=int, help="of a model with random weights")
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=128, help="for each prompt")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on the CPU")
    parser.add_argument("--rounds", type=int, default=7)
    return parser.parse_args(arguments)


@torch.no_grad()
def main() -> None:
    options, started = parse(), time.monotonic()
    out = options.out or Path("runs/whole_models", options.workload)
    kernels = options.kernels or out / "kernels"
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    workload = WORKLOADS[options.workload](options)
    out.mkdir(parents=True, exist_ok=True)
    if options.search_only:
        searched = search(workload, out, kernels, time_limit=options.time_limit, trials=options.trials)
        (out / "searched.json").write_text(json.dumps(searched, indent=1))
        return
    searching = [sys.executable, __file__, *sys.argv[1:], "--search-only"]
    models = contestants(workload, kernels, searching, is_beside=torch.cuda.is_available())
    report = {"workload": options.workload} | measure(workload, models, options.rounds)
    (out / "measured.json").write_text(json.dumps(report | say(wall_s=time.monotonic() - started), indent=1))


if __name__ == "__main__":
    main()

"""Optimises a pretrained sentence encoder once, saves its kernels, and applies them to a model loaded anew.

    python examples/whole_model.py

It needs `transformers`, and downloads 90 MB. A second run finds the kernels, and starts at `kopt.apply`.
"""

from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import kopt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
KERNELS = Path("runs/minilm-kernels")
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
EXAMPLES = [
    ["A cat sleeps on the warm windowsill.", "Stocks fell."],
    ["The train to the coast leaves at nine, and it stops in every village on the way.", "Tea?", "It may rain."],
]

tokenizer = AutoTokenizer.from_pretrained(NAME)


def load():
    return AutoModel.from_pretrained(NAME, dtype=DTYPE).to(DEVICE)


@torch.no_grad()
def embed(model, texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    tokens = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(1))


def main():
    if not KERNELS.exists():
        # Without compare=False it also times torch.compile, which takes minutes to compile on a small machine.
        result = kopt.optimize_model(
            load(), lambda m: [embed(m, each) for each in EXAMPLES], time_limit=60, compare=False
        )
        result.save(KERNELS)

    model = kopt.apply(load(), KERNELS)
    texts = ["Where is my kitten napping?", "Your cat is asleep by the window.", "Shares dropped sharply.", "Hello!"]
    found = embed(model, texts)
    print(f"Similarity to the first text: {(found @ found[0]).tolist()}")
    print(f"Greatest difference from the original: {(found - embed(load(), texts)).abs().max():.1e}")
    print(kopt.stats(model))


if __name__ == "__main__":
    main()

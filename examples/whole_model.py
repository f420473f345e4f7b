"""Optimises a pretrained sentence encoder once, saves its kernels, and applies them to a model loaded anew.

    python examples/whole_model.py

It needs `transformers`, downloads 90 MB, and takes a few minutes on a CPU. Without `compare=False` it also times
torch.compile, which takes some minutes more.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import kopt

name = "sentence-transformers/all-MiniLM-L6-v2"
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)


def load():
    return AutoModel.from_pretrained(name, dtype=dtype).to(device)


@torch.no_grad()
def encode(model, texts):
    return model(**tokenizer(texts, padding=True, return_tensors="pt").to(device)).last_hidden_state


examples = [["A cat sleeps on the windowsill.", "Stocks fell."], ["The train leaves at nine, and is often late."] * 6]
result = kopt.optimize_model(load(), lambda m: [encode(m, each) for each in examples], time_limit=60, compare=False)
result.save("runs/kernels")  # text only, to be committed

model = kopt.apply(load(), "runs/kernels")  # in any process, with any weights
texts = ["Where is my kitten?", "Shares dropped sharply after the announcement.", "Hello!"]  # a new shape
print((encode(model, texts) - encode(load(), texts)).abs().max(), kopt.stats(model))

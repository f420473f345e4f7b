"""The first layers of two pretrained models, on real text. They are downloaded from Hugging Face."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
import transformers

import kopt
from kopt.api.saved import save
from kopt.report import write_reports
from kopt.synth.planner import Planner
from tests.backend.quick import bundles_for

pytestmark = pytest.mark.slow

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "Tea?",
    "A cat sleeps on the warm windowsill.",
    "The train to the coast leaves at nine, and it stops in every village on the way.",
    "Stocks fell sharply after the bank raised its rates for the third time this year.",
    "Why is the sky blue?",
]

IN_ANOTHER_PROCESS = """
import sys, torch, kopt
model, batch = torch.load(sys.argv[1], weights_only=False)
with torch.no_grad():
    torch.testing.assert_close(model(**batch)[0], type(model).forward(model, **batch)[0], atol=1e-4, rtol=1e-4)
print(kopt.stats(model).reasons.keys() <= {"baseline"})
"""


def test_an_encoder_is_optimised_saved_and_applied_to_a_new_model(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def load():
        return transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=1)

    def batch(texts):
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    def run(model):
        return [model(**batch(texts)).last_hidden_state for texts in (TEXTS[:2], TEXTS[1:4])]

    plain, out = load(), tmp_path / "out"
    before = dict(vars(plain))
    result = kopt.optimize_model(plain, run, trials=1, threads=1, max_length=32, compare=False, progress=False, out=out)
    assert vars(plain) == before and result.agrees and list(result.baselines_ms) == ["eager"]
    assert json.loads((out / "summary.json").read_text())["trials"]["accepted"] == 1
    assert not list(out.rglob("*.pt"))
    write_reports(moved := out.rename(tmp_path / "moved"))
    assert "The whole of <code>run</code>" in (moved / "report.html").read_text()

    model = kopt.apply(load(), result.save(tmp_path / "kernels"), strict=True)
    for texts in TEXTS[:1], TEXTS[3:], TEXTS[::2], TEXTS[1:]:
        torch.testing.assert_close(model(**batch(texts))[0], plain(**batch(texts))[0], atol=1e-4, rtol=1e-4)
    stats = kopt.stats(model)
    assert stats.fast_calls + stats.reasons.get("baseline", 0) == 4  # which of the two is a matter of timing

    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["architectures"] == ["BertModel"]
    torch.save((model, batch(TEXTS[:3])), tmp_path / "model.pt")
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS, tmp_path / "model.pt"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip() == "True"


def first_seed(loaded):
    return next(seed.source for seed in Planner(loaded, "recipes", contextlib.nullcontext).seeds() if seed.source)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decoder_generates_the_originals_tokens_with_every_call_on_its_kernels(tmp_path, cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=1, dtype=torch.float32)

    def generate(model, text, tokens):
        settings = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "output_logits": True}
        prompt = tokenizer(text, return_tensors="pt")
        return model.generate(**prompt, **settings, cache_implementation=cache, return_dict_in_generate=True)

    plain = load()
    options = {"seed": first_seed} if cache == "dynamic" else {}
    bundles = bundles_for(plain, lambda m: [generate(m, text, 4) for text in TEXTS[1:3]], max_length=64, **options)
    model = kopt.apply(load(), save(bundles, tmp_path), strict=True)
    for text in TEXTS[3:]:
        found, wanted = generate(model, text, 10), generate(plain, text, 10)
        assert found.sequences.tolist() == wanted.sequences.tolist()
        torch.testing.assert_close(found.logits, wanted.logits, atol=1e-3, rtol=1e-4)
    assert kopt.stats(model) == kopt.Stats(20, 0, {})

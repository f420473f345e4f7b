"""An index out of range raises, as it does in torch."""

import subprocess
import sys

import pytest
import torch

from tests.synth.helpers import build, load, seed_of
from tests.synth.modules import task

TASKS = {
    "embedding": task(
        "return (self.table(x) * 2 + 1).tanh()",
        inputs="torch.randint(100, (32,))",
        init="self.table = nn.Embedding(100, 16)",
    ),
    "target": task(
        "return F.cross_entropy(logits, x)",
        inputs="torch.randint(100, (32,)), torch.randn(32, 100)",
        signature="x, logits",
    ),
    "gather": task(
        "return y.gather(1, x[:, None]).exp()",
        inputs="torch.randint(100, (32,)), torch.randn(32, 100)",
        signature="x, y",
    ),
    "cache": task(
        "return self.keys.index_copy_(0, x, y * 2).sum(1)",
        inputs="torch.arange(32), torch.randn(32, 16)",
        init="self.register_buffer('keys', torch.zeros(100, 16))",
        signature="x, y",
    ),
    "index_select": task(
        "return y.index_select(0, x).exp()", inputs="torch.randint(100, (32,)), torch.randn(100, 16)", signature="x, y"
    ),
}
QUICK = [("embedding", [])]
CASES = [(name, recipes) for name in TASKS for recipes in ([], None)]


@pytest.mark.parametrize(
    ("name", "recipes"), [each if each in QUICK else pytest.param(*each, marks=pytest.mark.slow) for each in CASES]
)
def test_a_bad_index_raises(name, recipes):
    seed, _ = seed_of(TASKS[name], recipes, compiled=True)
    model, original = build(seed, "ModelNew"), build(seed)
    x, *others = load(seed).get_inputs()
    torch.testing.assert_close(model(x, *others), original(x, *others))
    for bad in 100, 10**9, -101, -1:
        x[3] = bad
        with pytest.raises((IndexError, RuntimeError)) as expected:
            original(x, *others)
        with pytest.raises(expected.type):
            model(x, *others)


ON_A_GPU = """
torch.set_grad_enabled(False)
torch.set_default_device("cuda")
model, (x, *others) = ModelNew(), get_inputs()
torch.testing.assert_close(model(x, *others), Model.forward(model, x, *others))
assert kopt.stats(model).fast_calls == 1
x[3] = 100
try:
    model(x, *others).cpu()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "recipes"), [("embedding", []), ("target", None)])
def test_on_a_gpu_it_trips_an_assertion(name, recipes, tmp_path):
    """That spoils the CUDA context, so it needs a process of its own."""
    seed, _ = seed_of(TASKS[name], recipes, "cuda", compiled=True)
    (script := tmp_path / "script.py").write_text(f"{seed}\nimport kopt\n{ON_A_GPU}")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "device-side assert" in finished.stdout, finished.stderr

import subprocess
import sys

import pytest

import kopt.hw.cpu
from tests.recipes.snippets import H100, Snippet, assert_accurate, errors, leftovers, rewritten, seed_for

QUICK = {
    "stacked gru": Snippet("randn(7, 3, 5), randn(3, 3, 37)", "self.a(x, y)", "nn.GRU(5, 37, 3)"),
    "bidirectional lstm": Snippet(
        "randn(3, 6, 11), randn(4, 3, 21), randn(3, 4, 21).transpose(0, 1).contiguous()",
        "self.a(x, (y, z))",
        "nn.LSTM(11, 21, 2, batch_first=True, bidirectional=True)",
    ),
}
THOROUGH = {
    "no state, no bias": Snippet("randn(9, 19, 70)", "self.a(x)[0]", "nn.GRU(70, 33, 2, bias=False)"),
    "last cell only": Snippet("randn(5, 8, 3)", "self.a(x)[1][1]", "nn.LSTM(3, 100, 3, batch_first=True)"),
    "last state only": Snippet("randn(8, 2, 3)", "self.a(x)[1]", "nn.GRU(3, 64, 2, bidirectional=True)"),
    "tanh": Snippet("randn(12, 70, 9)", "self.a(x)", "nn.RNN(9, 50, 2)"),
    "relu": Snippet("randn(12, 2, 9)", "self.a(x)", "nn.RNN(9, 17, nonlinearity='relu', bidirectional=True)"),
    "one step, unbatched": Snippet("randn(1, 4)", "self.a(x)", "nn.LSTM(4, 1)"),
    "tiny inputs": Snippet("randn(6, 2, 4) / 1e4", "self.a(x)", "nn.GRU(4, 8, bias=False)"),
}
LARGE = {
    "more layers than fit": Snippet("randn(40, 5, 30)", "self.a(x)", "nn.GRU(30, 250, 11)"),
    "more sequences than fit": Snippet("randn(20, 333, 30)", "self.a(x)", "nn.LSTM(30, 200, 2)"),
    "wide": Snippet("randn(20, 3, 30)", "self.a(x)", "nn.LSTM(30, 700, 2)"),
    "half precision": Snippet("randn(20, 3, 30).half()", "self.a(x)", "nn.GRU(30, 90, 2).half()"),
}
CASES = QUICK | THOROUGH | LARGE
LOOPS = {
    "joined": Snippet(
        "randn(6, 3, 5), randn(3, 9)",
        "torch.stack([self.b(y := self.a(torch.cat((x[t], y), 1)).tanh()).relu() for t in range(6)])",
        "nn.Linear(14, 9); nn.Linear(9, 2)",
    ),
    "summed": Snippet(
        "randn(3, 5, 4), randn(3, 9)",
        "torch.stack([y := (self.a(y) + self.b(each)).relu() for each in x.unbind(1)], 1), y",
        "nn.Linear(9, 9); nn.Linear(4, 9, bias=False)",
    ),
    "two cells": Snippet(
        "randn(5, 3, 4)",
        "[y := self.b((z := self.a(self.c(x[t]), z))[0], y) for t in range(5)]; y, z",
        "nn.LSTMCell(6, 7); nn.GRUCell(7, 8); nn.Linear(4, 6)",
    ),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)])
def test_agrees_with_float64(name):
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(CASES[name], "recurrent"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_is_as_accurate_as_the_library_on_a_gpu(name):
    error, own = errors(seed_for(CASES[name], "recurrent", "cuda"), "cuda")
    assert error <= max(5 * own, 1e-5)


@pytest.mark.gpu
def test_is_true_fp32_when_the_library_is():
    error, _ = errors(seed_for(CASES["stacked gru"], "recurrent", "cuda", rnn_tf32=False), "cuda")
    assert error <= 3e-6


@pytest.mark.gpu
def test_uses_the_library_when_the_programs_cannot_all_be_resident():
    seed = seed_for(CASES["wide"], "recurrent", "cuda")
    error, own = errors(seed, "cuda", knobs={"UNITS": 1})
    assert error == pytest.approx(own, rel=0.5)


@pytest.mark.gpu
def test_a_wait_that_gives_up_is_an_error(tmp_path):
    seed = seed_for(CASES["stacked gru"], "recurrent", "cuda")
    silent = seed.replace("here += ", "here += 1000 * (step == 3) + ").replace("POLLS=8388608", "POLLS=1000")
    script = tmp_path / "silent.py"
    script.write_text(f"{silent}\nwith torch.device('cuda'), torch.no_grad():\n    print(ModelNew()(*get_inputs()))\n")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.returncode and "gave up waiting" in result.stdout + result.stderr


@pytest.mark.parametrize("name", CASES)
def test_plans_a_wavefront_for_a_gpu(name):
    graph = rewritten(CASES[name], "recurrent", **H100, rnn_tf32=True)
    assert ["launch_wavefront(" in each.target.launcher.source for each in graph.launches()] == [False, True]
    assert not {"gru", "lstm", "rnn_tanh", "rnn_relu"} & set(leftovers(graph))


@pytest.mark.parametrize("layer", ["nn.LSTM(4, 8, proj_size=3)", "nn.LSTM(4, 3000)"])
def test_leaves_projections_and_huge_layers_to_the_library(layer):
    assert not rewritten(
        Snippet("randn(5, 2, 4)", "self.a(x)[0]", layer), "recurrent", **H100, rnn_tf32=True
    ).launches()


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_steps_becomes_one_layer_at_the_precision_of_matmuls(name):
    graph = rewritten(LOOPS[name], "recurrent_loops recurrent", **H100, rnn_tf32=True)
    assert leftovers(graph).count("linear") <= 1
    assert not {"stack", "cat", "gru_cell", "lstm_cell"} & set(leftovers(graph))
    assert '"tf32x3"' in graph.launches()[-1].target.launcher.source


@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", LOOPS)
def test_a_rolled_loop_agrees_with_float64(name, on):
    if on == "cpu":
        kopt.hw.cpu.activate()
    assert_accurate(seed_for(LOOPS[name], "recurrent_loops recurrent", on), on)


@pytest.mark.parametrize("step", ["self.a(y, y)", "self.a(x[4 - t], y)", "self.a(x[t] + y, y)", "self.a(x[t], y * 2)"])
def test_other_loops_stay_as_they_are(step):
    snippet = Snippet("randn(5, 3, 4), randn(3, 4)", f"[y := {step} for t in range(5)]", "nn.GRUCell(4, 4)")
    assert leftovers(rewritten(snippet, "recurrent_loops")).count("gru_cell") == 5

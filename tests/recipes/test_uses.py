"""Kernels that are ordinary modules, as seeds get them."""

from pathlib import Path

import pytest

import kopt.hw.cpu
from kopt.engine.search.knobs import space_of
from kopt.records.target import target_of
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.knobs import Footprint, Knobs
from tests.recipes import manual_example
from tests.recipes.snippets import H100, Snippet, assert_accurate, seed_for
from tests.synth.helpers import graph_of

LAYERS = Snippet(
    "randn(40, 32)",
    "self.c(self.b(self.a(x).sigmoid()).sigmoid()).tanh()",
    "nn.Linear(32, 32); nn.Linear(32, 32); nn.Linear(32, 32)",
)
FUSED = {"chosen": {"matmuls": "fused", "small matmuls": "fused"}}


@pytest.mark.parametrize("dtype", ["float()", "bfloat16()"])
def test_an_epilogue_takes_several_tiles_and_its_other_operands(dtype):
    snippet = Snippet(f"randn(5, 74).{dtype}, randn(37).{dtype}", "g, u = x.chunk(2, 1); F.silu(g) * (u + y)")
    graph = graph_of(snippet.source)
    manual_example.rewrite(graph, None)
    seed = Draft.plain(graph, snippet.source).source()
    assert '"""Fuses silu, add, mul."""' in seed
    kopt.hw.cpu.activate()
    assert_accurate(seed, calls=1)


def test_that_is_the_manuals_example():
    manual = Path(__file__).parents[2].joinpath("docs", "extending.md").read_text().split("\n## ")[1]
    blocks = [each.partition("```")[0] for each in manual.split("```python\n")[1:]]
    assert blocks and all(block in Path(manual_example.__file__).read_text() for block in blocks)


def test_equal_uses_share_their_knobs_and_all_share_the_body():
    seed = seed_for(LAYERS, "matmuls", **H100, **FUSED)
    assert seed.count("def direct_matmul(") == 1
    assert "planes_matmul" not in seed
    splits = [set(knob.kernels) for knob in space_of(seed).knobs if knob.name == "SPLIT"]
    assert splits == [{f"fused_linear_{end}_kernel", f"fused_linear_{end}_sum_kernel"} for end in ("sigmoid", "tanh")]


def test_a_task_keeps_its_own_names():
    class Clashing(Snippet):
        @property
        def source(self):
            return f"from torch import tanh\n{super().source}\n\ndef sigmoid(x):\n    return x.sigmoid()\n"

    kopt.hw.cpu.activate()
    snippet = Clashing("randn(9, 20)", "tanh(sigmoid(self.a(x)))", "nn.Linear(20, 20)")
    assert_accurate(seed_for(snippet, "matmuls", **FUSED), calls=1)  # which also runs the task's own `forward`


def test_settings_that_cannot_fit_are_not_offered():
    knobs = Knobs([{"BLOCK": 256, "num_stages": 4}, {"BLOCK": 64, "num_stages": 4}], {"BLOCK": (32, 128, 512)})
    knobs = Knobs(knobs.settings, {**knobs.choices, "num_stages": (2,)})
    fitted = knobs.within(target_of("sm_89"), lambda each: Footprint(300 * each["BLOCK"] * each["num_stages"]))
    assert fitted.settings == [{"BLOCK": 128, "num_stages": 2}, {"BLOCK": 64, "num_stages": 4}]
    assert fitted.allowed["BLOCK"] == [32, 64, 128]

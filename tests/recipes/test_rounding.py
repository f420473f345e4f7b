"""A seed rounds a convolution to TF32 only where the library does."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.synth.kernels.conv.rounding import exact_in_library
from tests.recipes.snippets import H100, Snippet, rewritten
from tests.synth.helpers import graph_of

NETWORK = Snippet(
    "randn(2, 3, 9, 9)",
    "self.c(self.b(self.a(x).relu()).relu())",
    "nn.Conv2d(3, 16, 3, padding=1); nn.Conv2d(16, 16, 3, 2, 1); nn.Conv2d(16, 24, 1)",
)


class RoundsWideInputs(TorchDispatchMode):
    """A library that uses TF32 from 16 channels up."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.conv2d) and args[0].shape[1] >= 16:
            args = ((args[0].view(torch.int32) & -0x2000).view(torch.float32), *args[1:])
        return op(*args, **(kwargs or {}))


def probed(snippet):
    graph = graph_of(snippet.source)
    with RoundsWideInputs():
        return exact_in_library(graph, nullcontext)


def rounds(snippet, recipes, **context):
    """For each convolution in turn, whether its kernel rounds."""
    launches = rewritten(snippet, recipes, **H100, cudnn_tf32=True, **context).launches()
    sources = [each.target.launcher.source for each in launches if not each.meta.get("once")]
    return ['PRECISION="tf32"' in source for source in sources]


def test_only_the_layers_that_the_library_rounds_are_rounded():
    exact = probed(NETWORK)
    assert rounds(NETWORK, "direct_convolutions", channels_last=True, exact_convolutions=exact) == [False, True, True]


def test_the_answer_outlasts_a_change_of_weights_and_layout():
    folded = Snippet(
        "randn(2, 3, 9, 9)",
        "self.c(self.b(self.a(x)).relu())",
        "nn.Conv2d(3, 16, 1, bias=False); nn.BatchNorm2d(16); nn.Conv2d(16, 8, 1)",
        training=False,
    )
    assert rounds(folded, "folded_norms channel_mixing", exact_convolutions=probed(folded)) == [False, True]


def test_another_seed_still_rounds_everywhere():
    context = {"channels_last": True, "exact_convolutions": probed(NETWORK), "chosen": {"convolutions": "rounded"}}
    assert rounds(NETWORK, "direct_convolutions", **context) == [True] * 3


def test_a_large_layer_is_probed_on_fewer_samples(monkeypatch):
    monkeypatch.setattr("kopt.synth.kernels.conv.rounding._LARGEST_PROBE", 10_000)
    assert len(probed(replace(NETWORK, inputs="randn(2**26, 3, 9, 9)"))) == 1


def test_a_lone_convolution_takes_no_turn_on_the_device():
    graph = graph_of(replace(NETWORK, forward="self.a(x)").source)
    assert exact_in_library(graph, pytest.fail) == frozenset()


@pytest.mark.gpu
def test_with_tf32_off_every_layer_is_found_exact():
    graph = graph_of(NETWORK.source, "cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert len(exact_in_library(graph, nullcontext)) == 3

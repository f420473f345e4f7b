"""A step of decoding becomes a few kernels a layer."""

import pytest
import torch

from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.program import Program
from tests.recipes.decoders import DECODERS, decoder
from tests.recipes.snippets import H100, Snippet, Whole, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import assert_agrees, load, seed_of

SLOW = pytest.mark.slow
LEFT_TO_FUSE = {"linear", "scaled_dot_product_attention", "softmax", "rms_norm", "layer_norm", "mean", "silu", "neg"}
WRITES = {"index_copy_", "index_put_", "scatter_", "copy_"}
CACHES = "nn.Buffer(randn(2, 2, 200, 16)); nn.Buffer(randn(2, 2, 200, 16))"
QUERIES = "randn(2, 2, 1, 16), randn(2, 2, 1, 16), randint(200, (1,))"
ATTEND = "F.scaled_dot_product_attention(x, self.a, self.b"


@pytest.mark.parametrize("name", DECODERS)
def test_a_layer_is_a_few_kernels(name):
    graph = rewritten(Whole(decoder(**DECODERS[name])), "decoding", **H100)
    assert not set(leftovers(graph)) & (LEFT_TO_FUSE | WRITES)
    assert len(graph.launches()) == {"plain": 12, "a place for each row": 8, "a growing cache": 5}.get(name, 6)


@pytest.mark.parametrize("name", [pytest.param(each, marks=[SLOW] * (each != "plain")) for each in DECODERS])
def test_a_decoder_is_as_exact_as_it_was(name):
    assert_accurate(seed_for(Whole(decoder(**DECODERS[name])), "decoding", **H100), calls=1)


@SLOW
@pytest.mark.parametrize("name", ["a norm over all heads", "merged weights", "fp32"])
def test_a_decoder_that_is_planned_for_a_cpu(name):
    seed = seed_for(Whole(decoder(**DECODERS[name])), "decoding")
    assert "stream_vectors" in seed
    assert_accurate(seed, calls=1)


def test_a_cpu_narrows_weights_only_while_that_changes_no_value():
    layers = "nn.Linear(203, 170); nn.Linear(203, 170)"
    task = load(seed_for(Snippet("randn(2, 203)", "F.silu(self.a(x)) * self.b(x)", layers), "decoding"))
    model, [x], narrow, types = task.ModelNew().bfloat16().float(), task.get_inputs(), task.narrow_if_exact, []
    task.narrow_if_exact = lambda weights: types.append((kept := narrow(weights))[0].dtype) or kept
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(model(x), task.Model.forward(model, x))
            model.b.weight[-1, -1] += 1e-3
    assert types == [torch.bfloat16, torch.float32]


def test_the_guard_pauses_only_before_the_last_launch():
    source = decoder(layers=2)
    emitter = Emitter(rewritten(Whole(source), "decoding", **H100), Program(source))
    emitter._may_pause = True  # as on a GPU
    lines, _ = emitter.plain_body()
    assert [line.partition("(")[0] for line in lines[-2:]] == ["before_writing", "update_caches"]


@SLOW
@pytest.mark.parametrize(("second", "late"), [(1, 2), (0, 1)], ids=["its own part", "the same part"])
def test_two_layers_with_their_caches_in_one_tensor(second, late):
    layer = "self.a[{0}, 0].index_copy_(2, {1}, y); self.a[{0}, 1].index_copy_(2, {1}, x); "
    layer += "x = F.scaled_dot_product_attention(x, self.a[{0}, 0], self.a[{0}, 1]); "
    forward = f"{layer.format(0, 'z')}w = 199 - z; {layer.format(second, 'w')}x"
    snippet = Snippet(QUERIES, forward, "nn.Buffer(randn(2, 2, 2, 2, 200, 16))")
    assert sum(len(each.meta["val"]) == 3 for each in rewritten(snippet, "decoding", **H100).launches()[:2]) == late
    assert_accurate(seed_for(snippet, "decoding", **H100))


def test_repeated_layers_share_their_kernels():
    one, three = (seed_for(Whole(decoder(layers=count)), "decoding", **H100) for count in (2, 4))
    assert one.count("_KNOBS = ") == three.count("_KNOBS = ") == 5


@SLOW
def test_the_batch_and_the_length_of_a_growing_cache_may_be_free():
    source = decoder([(2, 3), (6, 400), (3, 70)], cache="cat", dtype="float32", attention="repeated")
    seed, applied = seed_of(source, ["decoding"], **H100)
    assert applied == ("decoding",)
    assert "torch.cat(" not in seed.partition("def compute")[2]
    assert_agrees(seed)


@SLOW
@pytest.mark.parametrize(
    "forward",
    [
        f"{ATTEND}, (torch.arange(200, device=x.device) % 67 == z % 67).view(1, 1, 1, -1))",
        f"{ATTEND}, -(torch.arange(200, device=x.device) - z).abs().to(x.dtype) * y[..., :1].abs())",
        f"self.a[:, :, z - 200] = y; self.b[:, :, z - 200] = -y; {ATTEND})",
        f"self.a.index_copy_(2, z, y); self.b.index_copy_(2, z, x); total = self.a.sum(2); {ATTEND}), total",
        f"self.a.index_copy_(2, z, y); self.b.index_copy_(2, 199 - z, x); {ATTEND})",
        f"self.a.index_copy_(2, z, y); self.b.index_copy_(2, z, x); z.zero_(); {ATTEND})",
        "rows, heads = torch.arange(2)[:, None], torch.arange(2); "
        f"self.a[rows, heads, z] = y[:, :, 0]; self.b[rows, heads, z] = x[:, :, 0]; {ATTEND})",
        f"out = {ATTEND}); self.a.index_copy_(2, z, y); self.b.index_copy_(2, z, x); out",
    ],
    ids=[
        "holes",
        "a bias",
        "a negative place",
        "another reader",
        "two places",
        "a changed place",
        "three indices",
        "a later write",
    ],
)
def test_masks_and_writes_keep_their_meaning(forward):
    snippet = Snippet(QUERIES, forward, CACHES)
    assert_accurate(seed_for(snippet, "decoding", **H100), knobs={"SPLITS": 2, "BLOCK": 32})


@SLOW
def test_what_the_mask_hides_is_not_read():
    mask = "(torch.arange(200, device=x.device) <= z).view(1, 1, 1, -1)"
    task = load(seed_for(Snippet(QUERIES, f"{ATTEND}, {mask})", CACHES), "decoding", **H100))
    model, (x, y, _) = task.ModelNew(), task.get_inputs()
    with torch.no_grad():
        wanted = task.Model.forward(model, x, y, torch.tensor([40]))
        model.b[:, :, 128:] = torch.nan
        torch.testing.assert_close(model(x, y, torch.tensor([40])), wanted)


@SLOW
@pytest.mark.parametrize("place", [-1, 200])
def test_a_place_outside_the_cache_raises(place):
    forward = f"self.a.index_copy_(2, z, y); self.b.index_copy_(2, z, x); {ATTEND})"
    task = load(seed_for(Snippet(QUERIES, forward, CACHES), "decoding", **H100))
    with torch.no_grad(), pytest.raises(IndexError):
        task.ModelNew()(*task.get_inputs()[:2], torch.tensor([place]))


@SLOW
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float"), (7, "half")])
def test_weights_that_are_transposed_or_given(rows, dtype):
    snippet = Snippet(
        f"randn({rows}, 1, 37).{dtype}(), randn(20, 50).{dtype}()",
        "h = torch.addmm(self.b, x.view(-1, 37), self.a).view(-1, 1, 100); "
        "F.linear(h[..., ::2] * h[..., 1::2].tanh(), y)",
        f"nn.Parameter(randn(37, 100).{dtype}() / 6); nn.Parameter(randn(100).{dtype}())",
    )
    assert len(rewritten(snippet, "decoding", **H100).launches()) == 2
    assert_accurate(seed_for(snippet, "decoding", **H100))

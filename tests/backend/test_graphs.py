"""Which graphs are recorded, with what ranges, and that each kind of model is served."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import kopt
from kopt.api.saved import apply_bundles
from kopt.backend.recording.session import emptied
from tests.backend.quick import bundles_for, recorded
from tests.backend.test_applying import Net, call

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def ranges_of(graph):
    return [(each.low, each.high) for each in graph.pattern.ranges]


def served(function, *calls, **options):
    """A plain model, and its copy with kernels that were made on another."""
    bundles = bundles_for(Lambda(function), lambda m: [m(*copy.deepcopy(each)) for each in calls], **options)
    plain = Lambda(function)
    return plain, apply_bundles(copy.deepcopy(plain), bundles)


def test_tasks_depend_on_neither_the_order_of_calls_nor_names_nor_weights():
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Net()

        def forward(self, tokens, mask):
            return self.inner(tokens, mask)

    shapes = [(1, 6), (4, 9), (3, 3), (2, 1)]
    (one,) = recorded(Net(), lambda m: [call(m, *shape) for shape in shapes])[0].graphs
    (other,) = recorded(Renamed(), lambda m: [call(m, *shape) for shape in reversed(shapes)])[0].graphs
    assert (one.name, one.source, one.pattern) == (other.name, other.source, other.pattern)
    assert ranges_of(one) == [(1, 8), (1, 256)]


def test_a_length_is_free_though_it_never_changed_and_ends_where_the_model_does():
    def placed(self, ids):
        return functional.embedding(torch.arange(ids.shape[1]), self.linear.weight.repeat(5, 1)) * ids[..., None]

    ids = torch.ones(2, 7).long()
    assert ranges_of(*recorded(Lambda(placed), lambda m: m.forward(ids))[0].graphs) == [(1, 2), (1, 40)]
    assert ranges_of(*recorded(Lambda(placed), lambda m: m(ids), max_length=20)[0].graphs) == [(1, 2), (1, 20)]
    assert ranges_of(*recorded(Lambda(lambda m, x: m.linear(x).relu()), lambda m: m(torch.ones(4, 8)))[0].graphs) == []


def test_a_model_that_sets_itself_up_is_served_after_that_and_left_as_it_was():
    def lazy(self, x):
        if not hasattr(self, "handle"):
            self.handle = self.linear.register_forward_hook(lambda module, args, result: 2 * result)
            return self.linear(x).sin()
        return self.linear(x).cos()

    model, x = Lambda(lazy), torch.randn(4, 8)
    bundles = bundles_for(model, lambda m: m(x))
    assert not model.linear._forward_hooks and not hasattr(model, "handle")
    fast = apply_bundles(copy.deepcopy(model), bundles)
    torch.testing.assert_close([fast(x) for _ in range(3)], [model(x) for _ in range(3)])
    assert kopt.stats(fast).fast_calls >= 2


def test_a_mask_shows_how_long_a_cache_is():
    model = Lambda(lambda self, ids, mask: (ids[:, None, :, None] * mask).sum(-1))
    (graph,) = recorded(model, lambda m: m(torch.ones(1, 7).long(), torch.ones(1, 1, 7, 9).bool()))[0].graphs
    assert ranges_of(graph) == [(1, 256), (1, 2048)]


def test_a_growing_cache_is_audited_up_to_its_top_and_layers_are_a_loop():
    def step(self, x, *caches):
        grown = []
        for cache in caches:
            grown.append(torch.cat([cache, self.linear(x).expand(1, 200, 1, 8)], 2))
            x = x + (grown[-1] * x).mean((0, 1, 2)).tanh()
        return x, grown

    def run(model):
        x, caches = torch.randn(8), [torch.randn(1, 200, 3, 8) for _ in range(6)]
        for _ in range(3):
            x, caches = model(x, *caches)

    (graph,) = recorded(Lambda(step), run)[0].graphs
    assert ranges_of(graph) == [(1, 2048)] and "{'n0': 512}" in graph.source
    assert graph.model.count("torch.cat") <= 3 and "for layer in range(" in graph.model


@torch.library.custom_op("kopt_tests::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


mystery.register_fake(torch.empty_like)


def broken(self, x):
    x = self.linear(x).relu()
    if x.sum().item() > -1:
        x = self.linear(x * 2).sin()
    return x


def autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = self.linear(x)
        with torch.autocast("cpu", enabled=False):
            z = self.linear(y.float())
        return z, y @ self.linear.weight


def stateful(self, x):
    self.total.mul_(0.5).add_(self.linear(x).sum(0))
    x[:, 1::2] += 1 - self.total[::2] / x.shape[0] ** 0.5
    return 2 * x + (0 < x)  # noqa: SIM300


MODELS = {
    "a graph break": broken,
    "another library's operator": lambda m, x: m.linear(mystery(m.linear(x).tanh())).exp(),
    "a random draw": lambda m, x: functional.dropout(m.linear(x).tanh(), 0.5, True).mul(2).add(torch.rand(8)).exp(),
    "autocast inside": autocast,
    "updates in place": stateful,
    "numpy": lambda m, x: m.linear(torch.from_numpy(m.linear(x).relu().numpy() * 2)).cos(),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_kernels_cannot_replace_runs_between_them(name):
    plain, fast = served(MODELS[name], [torch.randn(3, 8)], [torch.randn(6, 8)])
    for rows in 5, 2:
        x, found = torch.randn(rows, 8), []
        for model in plain, fast:
            torch.manual_seed(rows)
            found.append((model(given := x.clone()), given, model.total))
        torch.testing.assert_close(*found)
    assert kopt.stats(fast) == kopt.Stats(2, 0, {})


def test_autocast_around_the_call_is_a_part_of_the_computation():
    x = torch.randn(4, 8)
    bundles = bundles_for(Lambda(broken), torch.autocast("cpu", torch.bfloat16)(lambda m: m(x)))
    plain = Lambda(broken)
    fast = apply_bundles(copy.deepcopy(plain), bundles)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        torch.testing.assert_close(fast(x), plain(x))
    with pytest.warns(UserWarning, match="its computation"):
        torch.testing.assert_close(fast(x), plain(x))
    assert kopt.stats(fast) == kopt.Stats(1, 1, {"computation": 1})


def test_operators_are_the_same_under_a_torch_function_mode():
    def operators(self, x):
        y = -((1 - x) ** 2) / 3 + 2**x + 3 * x % 2 + x // 2 @ self.linear.weight
        y[0] = 1
        y += ~(x > 0) & (1 >= x) | (x == y)  # noqa: SIM300
        return y

    plain, fast = served(operators, [x := torch.randn(4, 8)])
    with torch.device("cpu"):
        torch.testing.assert_close(fast(x), plain(x))
    assert kopt.stats(fast).fast_calls == 1


def test_results_that_share_memory_still_do():
    def views(self, x):
        y = self.linear(x).relu()
        return y, y[:, 0], x.mul_(2).t()

    _, fast = served(views, [torch.randn(4, 8)])
    whole, column, turned = fast(x := torch.randn(4, 8))
    whole.fill_(7), x.fill_(5)
    assert column.tolist() == [7] * 4 and turned.unique().tolist() == [5] and kopt.stats(fast).fast_calls == 1


def test_inputs_of_any_layout_are_served_unless_a_write_would_go_astray():
    def writes(self, x, y):
        return x.mul_(2) + self.linear(y).tanh()

    plain, fast = served(writes, [torch.randn(4, 8), torch.randn(4, 8)])
    calls = {
        "read with gaps": (lambda m: (m[:32].view(4, 8), m[64:].view(4, 16)[:, ::2]), None),
        "read off alignment": (lambda m: (m[:32].view(4, 8), m[65:97].view(4, 8)), None),
        "written with gaps": (lambda m: (m[:64].view(4, 16)[:, ::2], m[64:96].view(4, 8)), "layout"),
        "overlapping": (lambda m: (m[:32].view(4, 8), m[16:48].view(4, 8)), "overlap"),
    }
    for name, (make, reason) in calls.items():
        memory, before = torch.randn(128), kopt.stats(fast)
        found = [(model(*make(own := memory.clone())), own) for model in (plain, fast)]
        torch.testing.assert_close(*found)
        assert kopt.stats(fast).reasons.keys() - before.reasons.keys() == ({reason} if reason else set()), name


def test_submodules_that_are_called_from_outside_are_entries():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (Lambda(lambda m, x: m.linear(x).relu()) for _ in range(2))

        def both(self, x):
            return self.right(self.left(x))

    x, plain = torch.randn(4, 8), Pair()
    (bundle,) = bundles_for(Pair(), lambda m: m.both(x))
    fast = apply_bundles(copy.deepcopy(plain), [bundle])
    torch.testing.assert_close(fast.both(x), plain.both(x))
    assert (bundle.binding.entries, kopt.stats(fast).fast_calls) == (("left", "right"), 2)


FREE_FORM = """
from kopt_original import Model

class ModelNew(Model):
    def forward(self, x):
        return ((x @ self.weight_0.T + self.weight_1).clamp_min(0) + 1,)
"""


@pytest.mark.parametrize("variant", [{"seed": lambda _: FREE_FORM, "llm": "any"}, {"seed": None, "baseline": "eager"}])
def test_an_llms_class_runs_on_the_models_own_weights_and_a_ceded_call_on_the_original(variant):
    plain, fast = served(lambda m, x: m.linear(x).relu() + 1, [torch.randn(3, 8)], [torch.randn(6, 8)], **variant)
    for model in plain, fast:
        model(torch.ones(2, 8))
        model.linear.weight.data.mul_(2)
    torch.testing.assert_close(fast(x := torch.randn(5, 8)), plain(x))
    assert kopt.stats(fast) == (kopt.Stats(2, 0, {}) if variant["seed"] else kopt.Stats(0, 2, {"baseline": 2}))


def test_a_run_that_cannot_be_repeated_is_refused():
    batches = iter([torch.ones(2, 8)])
    with pytest.raises(kopt.InputError, match="no call the second time"):
        kopt.optimize_model(Lambda(broken), lambda m: [m(x) for x in batches], progress=False)


def test_weights_that_made_room_come_back_even_after_an_interrupt():
    weight = nn.Parameter(torch.arange(6.0))
    tail = weight.detach()[4:]
    with pytest.raises(KeyboardInterrupt), emptied([weight.untyped_storage()]):
        assert weight.untyped_storage().nbytes() == 0
        raise KeyboardInterrupt
    tail.neg_()
    assert weight.tolist() == [0, 1, 2, 3, -4, -5]

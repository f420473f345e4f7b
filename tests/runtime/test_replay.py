"""A replayed call does all that the plain call does. Each test runs on a stand-in, and on a GPU if there is one."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kopt
from kopt.export.runtime import replay as module
from kopt.export.runtime.deep_settings import _DeepSettings
from kopt.export.runtime.guard import Verified
from kopt.export.runtime.module_guard import with_guard
from kopt.judge.candidate.redzones import RedZones
from kopt.judge.reference.conditions import conditions_of
from kopt.judge.reference.graphs import GraphBaseline
from kopt.judge.task.values import Inputs
from kopt.runtime import Replay, ReplayedBaseline, replayed
from kopt.synth.codegen.assemble import Draft
from tests.synth.helpers import assert_close, build, load
from tests.synth.helpers import graph_of as trace
from tests.synth.modules import ranged, task

pytestmark = pytest.mark.usefixtures("graphs")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)
        self.calls = 0

    def forward(self, x, *, scale=1.0):
        self.calls += 1
        y = self.norm(self.linear(x.mul_(2))) * scale
        return {"y": y, "again": y, "given": x, "parts": (y.sum(0), None)}


def agree(plain, fast, make, times=4, **kwargs):
    results = []
    for _ in range(times):
        x = make()
        twin = x.clone()
        results.append(((fast(twin, **kwargs), twin), (plain(x, **kwargs), x)))
    for actual, expected in results:  # earlier results must survive later calls
        assert_close(actual, expected, 1e-4)
    return results[-1][0]


@pytest.fixture
def blocks(device):
    plain = Block().to(device)
    return plain, copy.deepcopy(plain)


def test_it_runs_no_python_and_changes_state_and_inputs_once_a_call(blocks, device):
    plain, block = blocks
    result, x = agree(plain, replayed(block), lambda: torch.randn(8, 16, device=device), times=6)
    assert block.calls == 2  # the first call, and a recording
    assert_close(dict(block.state_dict()), dict(plain.state_dict()))
    assert result["given"] is x
    assert result["again"] is result["y"]


def test_shapes_arguments_streams_and_modes_may_alternate(blocks, device):
    plain, block = blocks
    fast = replayed(block)
    for _ in range(2):
        for rows, scale in (8, 1.0), (5, 1.0), (5, 3.0):
            agree(plain, fast, lambda rows=rows: torch.randn(rows, 16, device=device), scale=scale)
        with torch.inference_mode():
            agree(plain, fast, lambda: torch.randn(8, 16, device=device))
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            agree(plain, fast, lambda: torch.randn(5, 16, device=device))
            assert fast.replay.pool.last_stream == side
    assert not fast.failure


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:1].expand(6, 6), lambda x: x[:0], lambda x: x[1:, 1:]]
)
def test_inputs_keep_their_strides(view, device):
    fast = replayed(lambda x, y: x * 2 + y.sum())
    kept = [torch.randn(2, 6, 6, device=device) for _ in range(4)]
    for x, y in kept:
        torch.testing.assert_close(fast(view(x), y), view(x) * 2 + y.sum())
    assert fast.replay.graphs


def test_inputs_whose_addresses_repeat_are_not_copied(device):
    fast = replayed(lambda cache, x: cache.add_(x).sum(0))
    cache, xs = torch.zeros(4, 8, device=device), torch.randn(7, 8, device=device)

    def copied():
        return next(reversed(fast.replay.graphs.values())).copied

    for step, x in enumerate(xs[:4], 1):
        torch.testing.assert_close(fast(cache, x), 4 * xs[:step].sum(0))
    assert copied() == [1]
    for step in 5, 6, 7:
        xs[3] = xs[step - 1]
        expected = (cache + xs[3]).sum(0)
        torch.testing.assert_close(fast(cache, xs[3]), expected)
    assert copied() == []


def test_each_new_cache_is_soon_read_where_it_is(device):
    fast = replayed(lambda cache, x: cache.add_(x).sum(0))
    caches, xs = torch.zeros(7, 4, 8, device=device), torch.randn(5, 8, device=device)
    for cache in [each.clone() for each in caches]:
        for step, x in enumerate(xs, 1):
            torch.testing.assert_close(fast(cache, x), 4 * xs[:step].sum(0))
        assert 0 not in next(reversed(fast.replay.graphs.values())).copied
    assert len(fast.replay.graphs) <= 1 + module._MOST_DIRECT_GRAPHS


def test_a_graph_baseline_is_recorded_without_running_past_a_caches_end(device, monkeypatch):
    def prefill(cache, count):
        cache.index_copy_(0, count + torch.arange(3, device=device), torch.ones(3, device=device))
        return count.add_(3) * 2

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    inputs = Inputs.of(((torch.zeros(4, device=device), torch.tensor(0, device=device)), {}))
    baseline = GraphBaseline(prefill, torch.nn.Module(), inputs, ["args[0]", "args[1]"])
    baseline.record_again(inputs)
    assert baseline(inputs.tensors[0], inputs.tensors[1].zero_()) == 6


def test_overlapping_inputs_that_are_written_stay_right(device):
    fast = replayed(lambda x, y: x.mul_(2) + y)
    kept = [torch.ones(2, 4, device=device) for _ in range(4)]
    assert [fast(x, y.clone()).sum().item() for x, y in kept[:3]] == [12] * 3
    assert fast(kept[3][0], kept[3][0]).sum().item() == 16


def test_the_graph_that_was_used_longest_ago_makes_room(device, monkeypatch):
    monkeypatch.setattr(module, "_MOST_GRAPHS", 2)
    replay = Replay(device)

    def call(size):
        x = torch.randn(size, device=device)
        torch.testing.assert_close(replay.run(size, lambda x: [x + 1], [x])[0], x + 1)
        return [key for key, _ in replay.graphs]

    assert [call(1), call(2), call(3), call(1)] == [[1], [1, 2], [1, 2], [2, 1]]
    assert [call(3) for _ in range(module._CALLS_TO_EVICT)][-1] == [1, 3]


def test_of_many_shapes_only_those_that_come_again_are_recorded(device, monkeypatch):
    monkeypatch.setattr(module, "_FEW_SHAPES", 1)
    replay, kept = Replay(device), []
    for size in 1, 2, 3, 2:
        kept.append(x := torch.randn(size, device=device))
        torch.testing.assert_close(replay.run(size, lambda x: [x + 1], [x])[0], x + 1)
    assert [key for key, _ in replay.graphs] == [1, 2]


def test_the_pool_starts_afresh_when_it_outgrows_its_bound(device, monkeypatch):
    monkeypatch.setattr(module, "_POOL_BYTES", 0)
    replay, counts = Replay(device), []
    replay.pool.clear()
    replay.pool.largest = 0
    step = 2**22 if device.type == "cuda" else 2**8  # CUDA's allocator works in segments of megabytes
    for size in range(8 * step, 16 * step, step):
        for _ in range(2):
            assert replay.run(size, lambda x, size=size: [x.repeat(size).sum()], [torch.ones(1, device=device)])[0] > 0
        counts.append(len(replay.graphs))
        assert replay.pool.reserved <= 3 * replay.pool.largest
    assert 0 < min(counts) <= max(counts) <= 6


def test_after_a_failed_capture_it_runs_unreplayed_and_the_device_still_works(device):
    before = replayed(lambda x: x.cos())
    waits = replayed(lambda x: x * x.sum().item())
    for _ in range(3):
        x = torch.randn(8, device=device)
        torch.testing.assert_close((before(x), waits(x)), (x.cos(), x * x.sum()))
    assert "captur" in waits.failure
    assert not before.failure
    assert before.replay.graphs
    if device.type == "cuda":
        torch.ones(4, pin_memory=True)
        torch.cuda.empty_cache()


def test_a_function_that_changes_the_objects_it_is_given_runs_unreplayed(device):
    def grow(cache, x):
        cache.keys = torch.cat([cache.keys[-1:], x])
        return cache.keys.sum()

    fast, cache = replayed(grow), SimpleNamespace(keys=torch.zeros(2, device=device))
    assert [fast(cache, torch.full((1,), n + 1.0, device=device)).item() for n in range(4)] == [1, 3, 5, 7]


def test_inside_an_outer_capture_it_becomes_part_of_that_graph(device):
    fast, x = replayed(lambda x: x.sin() * 2), torch.randn(8, device=device)
    for _ in range(3):
        fast(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(torch.cuda.graph_pool_handle())
        y = fast(x)
        graph.capture_end()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.sin() * 2)


def test_threads_take_turns(device):
    fast, wrong = replayed(lambda x: (x + 1) * 2), []
    fast(torch.zeros(64, device=device))

    def work(number):
        kept = [torch.full((64,), 100.0 * number + step, device=device) for step in range(30)]
        wrong.extend(x for x in kept if not torch.equal(fast(x), (x + 1) * 2))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == []


def seed_and_original(source, device, training=False):
    """A replayed seed of plain torch calls."""
    seed = Draft.plain(trace(source, device.type, training), source).source(replayed=True)
    return [build(each, name, device, training) for each, name in ((seed, "ModelNew"), (source, "Model"))]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.fc.weight.mul_(-1),
        lambda model: model.fc.weight.data.mul_(-1),
        lambda model: setattr(model.fc.weight, "data", model.fc.weight.flip(1)),
        lambda model: setattr(model.fc, "weight", nn.Parameter(model.fc.weight.flip(0))),
        lambda model: setattr(model.fc.weight, "data", model.fc.weight.T.contiguous().T),
        lambda model: setattr(model.fc.weight, "data", torch.arange(297.0).to(model.fc.bias)[1:].view(8, 37)),
    ],
)
def test_work_that_went_ahead_of_a_change_is_done_again(change, device):
    source = task("return (x @ self.fc.weight.sin().T).relu()", init="self.fc = nn.Linear(37, 8)")
    graph = trace(source, device.type, False)
    graph.once(next(graph.find(torch.ops.aten.sin)))
    seed = Draft.plain(graph, source).source(replayed=True)
    fast, plain = build(seed, "ModelNew", device, False), build(source, "Model", device, False)
    assert "def prepare" in seed
    for _ in range(2):
        agree(plain, fast, lambda: torch.randn(5, 37, device=device))
        change(fast)
        change(plain)
    with RedZones(device):  # as the judge calls it
        agree(plain, fast, lambda: torch.randn(5, 37, device=device))
    assert kopt.stats(fast).reasons == {}


CACHED = """
import torch
from kopt.runtime import Computation, Replay, guarded

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.total.add_(x * self.weight) * 2

def compute(device, weights, prepared, x, before_writing=lambda: None):
    y = x * weights["weight"]
    before_writing()
    return (weights["total"].add_(y) * 2,)

ROW = (torch.float32, (8,))
FORWARD = Computation(
    compute, device="DEVICE", inputs={"args[0]": ROW}, weights={"weight": ROW, "total": ROW}, writes=("total",),
    replay=Replay,
)

@guarded(FORWARD)
class ModelNew(Model):
    pass
"""


def test_state_is_written_only_after_the_check(device, graphs):
    file = load(CACHED.replace("DEVICE", device.type))
    fast, plain = file.ModelNew().to(device), file.Model().to(device)
    for _ in range(3):
        plain.weight = nn.Parameter(torch.randn(8, device=device))
        fast.weight = nn.Parameter(plain.weight.clone())
        agree(plain, fast, lambda: torch.randn(8, device=device))
    assert kopt.stats(fast).reasons == {}
    if graphs:
        watch, x = fast._kopt_guard.watch, torch.randn(8)
        fast(x), fast(x), graphs.log.clear()
        watch.readers.append(lambda: graphs.log.append("check"))
        watch.values.append(None)
        fast(x)
        assert graphs.log == ["replay", "check", "replay"]


def test_a_seed_replays_state_that_is_replaced(device):
    source = task("self.last = (self.last + x).tanh()\nreturn self.last * 2", init="self.last = torch.ones(5, 37)")
    fast, plain = seed_and_original(source, device)
    agree(plain, fast, lambda: torch.randn(5, 37, device=device))
    fast.last, plain.last = torch.zeros(5, 37, device=device), torch.zeros(5, 37, device=device)
    agree(plain, fast, lambda: torch.randn(5, 37, device=device))
    assert kopt.stats(fast).reasons == {}


def test_a_seed_replays_each_size_in_its_range(device):
    source = ranged("return (x * 2).softmax(-1)", [(2, 8), (9, 8)])
    fast, plain = seed_and_original(source, device)
    for rows in 2, 9, 5, 2:
        agree(plain, fast, lambda rows=rows: torch.randn(rows, 8, device=device))
    assert kopt.stats(fast).reasons == {}
    assert {sizes for sizes, _ in next(iter(fast._kopt_guard.attached.values())).replay.graphs} == {(2,), (5,), (9,)}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.hidden = nn.Linear(8, 8), torch.zeros(4, 8)

    def forward(self, x):
        self.hidden = self.linear(self.hidden + x).tanh()
        return self.hidden * 2


@pytest.mark.parametrize("kind", [Stateful, lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), nn.Tanh])
def test_a_replayed_baseline_follows_its_module(kind, device):
    with device:
        plain = kind()
    found = conditions_of(copy.deepcopy(plain), lambda: ((torch.randn(4, 8, device=device),), {}))
    verified = Verified(
        device.type,
        {"args[0]": (torch.float32, (4, 8))},
        writes=found.written,
        modes={"train": ()},
        settings=" ".join(map(":".join, found.settings.items())),
        reader=_DeepSettings,
        varying=found.varying,
    )
    fast = copy.deepcopy(plain)
    fast.__class__ = with_guard(verified, ReplayedBaseline())(type("ModelNew", (type(plain),), {}))
    fast._kopt_guard = None
    for _ in range(2):
        agree(plain, fast, lambda: torch.randn(4, 8, device=device))
        assert_close(dict(fast.state_dict()), dict(plain.state_dict()))
        [replay] = fast._kopt_guard.recordings.values()
        assert replay.graphs
        for weight in (*plain.parameters(), *fast.parameters()):
            weight.data = weight.flip(0)
    assert kopt.stats(fast).reasons == {}

"""A tape does all that the host code does, or there is none."""

import threading

import pytest
import torch

from kopt.judge.candidate.redzones import RedZones
from kopt.runtime import Computation, GpuWeightCache, Tapes
from tests.synth.helpers import load

FILE = """
import itertools

import torch
import triton
import triton.language as tl

calls, counter = [], itertools.count()

@triton.jit
def add(pair, out, size, factor, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(pair[0] + at, at < size) + tl.load(pair[1] + at, at < size) * factor, at < size)

def added(x, y, factor=1.0, out=None):
    out = torch.empty_like(x) if out is None else out
    # On a CPU, `add[grid]` would not go through `run`.
    add.run((x, y), out, x.numel(), factor, grid=lambda named: (triton.cdiv(x.numel(), named["BLOCK"]),), warmup=False)
    return out

def prepare(device, weights):
    return {"twice": weights["weight"] * 2}

def compute(device, weights, prepared, x, y):
    calls.append(1)
    BODY
"""
ROW = (torch.float32, (32,))


class Subject:
    def __init__(self, body, device, **options):
        pause = ", before_writing=lambda: None" * ("before_writing()" in body)
        source = FILE.replace("BODY", "; ".join(body)).replace("x, y):", f"x, y{pause}):")
        self.file, self.device = load(source), device
        self.weight = torch.randn(32, device=device)
        options |= {"inputs": {"args[0]": ROW, "args[1]": ROW}, "weights": {"weight": ROW}, "cache": GpuWeightCache}
        computation = Computation(self.file.compute, self.file.prepare, device=device.type, launch=Tapes, **options)
        self.bound = computation.bind([self.weight], device)

    def draw(self):
        return [*torch.randn(3, 32, device=self.device)[1:]]

    def is_taped(self):
        before = len(self.file.calls)
        self.bound(self.draw())
        return len(self.file.calls) == before


@pytest.fixture(autouse=True)
def own_driver(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the active driver is the GPU's")


def test_it_follows_inputs_and_weights_and_returns_what_the_code_would(device):
    body = [
        "z = added(torch.ops.aten.chunk.default(x, 2)[1], y.view(2, 16)[0], -0.5)",
        "out = x.new_empty(3, 16)",
        "added(z, prepared['twice'][16:], out=out[1])",
        "return out[1], x, y[4:].view(7, 4).T, z, z, 7",
    ]
    subject, results = Subject(body, device), []
    same = torch.randn(32, device=device)
    for x, y in [(same, same), (same, same), subject.draw(), subject.draw(), (same, same)]:
        subject.weight.data.normal_()
        z = x[16:] - 0.5 * y[:16]
        expected = [z + 2 * subject.weight[16:], x, y[4:].view(7, 4).T, z, z, 7]
        results.append((found := [*subject.bound([x, y])], expected))
        assert found[1] is x
        assert found[3] is found[4]
        assert found[2].data_ptr() == y[4:].data_ptr()
    for found, expected in results:
        torch.testing.assert_close(found, expected)
    assert subject.is_taped()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("added(x, y).neg_()", lambda x, y: -(x + y)),
        ("added(x.view(4, 8).T.reshape(32), y)", lambda x, y: x.view(4, 8).T.flatten() + y),
        ("added(x, y, float(x.sum() > 0))", lambda x, y: x + y * (x.sum() > 0)),
        ("added(x, y, float(x.data_ptr() % 256 > 0))", lambda x, y: x + y * (x.data_ptr() % 256 > 0)),
        ("added(x, y, 1 + next(counter) * 1e-9)", lambda x, y: x + y),
        ("added(x, triton.reinterpret(y, tl.float32))", lambda x, y: x + y),
        ("added(x, y).view(torch.int32)", lambda x, y: (x + y).view(torch.int32)),
    ],
)
def test_code_that_does_more_than_launch_runs_every_time(body, expected, device):
    subject = Subject([f"return ({body},)"], device)
    for _ in range(4):
        inputs = subject.draw()
        torch.testing.assert_close(subject.bound(inputs)[0], expected(*inputs))
    assert not subject.is_taped()


def test_an_input_is_written_once_a_call_and_only_after_the_check(device):
    subject = Subject(
        ["z = added(y, y)", "before_writing()", "return (added(x, z, out=x),)"], device, writes=("args[0]",)
    )
    subject.bound.pauses = True  # as on a GPU
    x, y = torch.zeros(32, device=device), torch.ones(32, device=device)
    seen = []
    for _ in range(4):
        subject.bound([x, y], (), lambda: seen.append(x[0].item()))
    assert seen == [0, 2, 4, 6]
    assert subject.is_taped()


def test_the_check_follows_the_launch_and_the_judge_sees_the_code_itself(device, watching):
    subject = Subject(["return (added(x, y),)"], device)
    subject.bound.values, subject.bound.ahead = (subject.bound.weights, {}), True  # as on a GPU, with nothing prepared
    assert [subject.is_taped() for _ in range(3)] == [False, False, True]
    assert subject.bound.shortcuts
    with pytest.raises(ZeroDivisionError):
        subject.bound(subject.draw(), (), lambda: 1 / 0)
    with RedZones(device):
        assert not subject.is_taped()
    with watching() as watch:
        assert not subject.is_taped()
    assert watch.launches == 1
    assert subject.is_taped()


def test_another_threads_launches_run_while_one_is_noted(device):
    subject, found = Subject(["meanwhile()", "return (added(x, y),)"], device), []
    ones = torch.ones(32, device=device)

    def meanwhile():
        thread = threading.Thread(target=lambda: found.append(subject.file.added(ones, ones).sum().item()))
        thread.start()
        thread.join()

    subject.file.meanwhile = meanwhile
    assert [subject.is_taped() for _ in range(3)] == [False, False, True]
    assert found == [64] * 3


@pytest.mark.gpu
def test_it_runs_on_the_callers_stream_and_in_the_callers_graph():
    subject = Subject(["return (added(added(x, y), weights['weight']),)"], torch.empty(0, device="cuda").device)
    subject.bound.values = subject.bound.weights, {}  # nothing is prepared
    assert [subject.is_taped() for _ in range(3)] == [False, False, True]
    (x, y), graph = subject.draw(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        [z] = subject.bound([x, y])
    x.normal_()
    graph.replay()
    torch.testing.assert_close(z, x + y + subject.weight)
    assert subject.is_taped()

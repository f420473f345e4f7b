"""What best_operator.py adds to its kernels' time, for models of 10 and of 300 weights.

python benchmarks/guard_overhead.py

On a GPU a call is timed as the judge does, from an idle device to an idle device, in turns with a bare replay of the
same kernels, which copies nothing in or out. On a CPU it is timed in turns with the bare `compute`.
"""

import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import kopt
from kopt.export.operator_file import render
from kopt.judge.reference.conditions import conditions_of
from kopt.records import Device, Task, TaskInfo, TensorSpec
from kopt.runtime import launch_directly, replayed

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH = 256 if ON_GPU else 8
CALLS = 300

MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear({width}, {width}) for _ in range({layers}))
        self.register_buffer("total", torch.zeros(16, {width}))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.total.add_(x) * 1 if {writes} else x
"""
SEED = """
from kopt.runtime import Computation, GpuWeightCache, Replay, WeightCache, guarded

WEIGHTS = {weights}

def prepare(device, weights):
    return {{path: weights[path].clone() for path in WEIGHTS if path != "total"}}

def compute(device, weights, prepared, x{pause}):
    source = prepared or weights
    for layer in range({layers}):
        x = torch.nn.functional.linear(x, source[f"layers.{{layer}}.weight"], source[f"layers.{{layer}}.bias"])
    if {writes}:
        before_writing()
        x = weights["total"].add_(x) * 1
    return (x,)

FORWARD = Computation(compute, {options}, inputs={{"args[0]": (torch.float32, (16, {width}))}}, weights=WEIGHTS)

@guarded(FORWARD)
class ModelNew(Model):
    pass
"""
FREE_FORM = """
from kopt.runtime import replayed

class ModelNew(Model):
    def forward(self, x):
        self.call = getattr(self, "call", None) or {wrap}(super().forward)
        return self.call(x)
"""


def exported(folder: Path, kind: str, layers: int) -> dict[str, Any]:
    writes = kind == "writes state"
    original = MODEL.format(width=WIDTH, layers=layers, writes=writes)
    (folder / "task.py").write_text(original)
    with torch.device(DEVICE):
        model = runpy.run_path(str(folder / "task.py"))["Model"]()
    weights = {path: (each.dtype, tuple(each.shape)) for path, each in model.state_dict().items()}
    options = ["prepare"] * kind.startswith("packed") + [f"device={DEVICE!r}", f"cache={'Gpu' * ON_GPU}WeightCache"]
    options += ["replay=Replay"] * ON_GPU + ['writes=("total",)'] * writes
    pause = ", before_writing=lambda: None" * writes
    seed = SEED.format(
        width=WIDTH, layers=layers, weights=weights, options=", ".join(options), writes=writes, pause=pause
    )
    winner = original + (FREE_FORM.format(wrap="replayed" * ON_GPU) if kind == "free-form class" else seed)
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else ""
    x, y = (TensorSpec(path, "float32", (16, WIDTH), (WIDTH, 1)) for path in ("args[0]", "output"))
    conditions = conditions_of(model, lambda: ((torch.ones(16, WIDTH, device=DEVICE),), {}))
    info = TaskInfo(Device(DEVICE, "", arch=arch), {"graph": 1.0}, (x,), (y,), conditions=conditions)
    path = folder / f"best_{kind.replace(' ', '_')}_{layers}.py"
    path.write_text(render(Task("task", "task.py", original), info, None if kind == "baseline" else winner, None))
    return runpy.run_path(str(path))


def in_turns(*calls: Callable[[], Any]) -> list[tuple[float, float]]:
    """For each, the median time of a call and the median time until its first replay, in microseconds."""
    replay, launched = torch.cuda.CUDAGraph.replay, []
    wait = torch.cuda.synchronize if ON_GPU else lambda: None

    def noted(graph: Any) -> None:
        launched.append(time.perf_counter())
        replay(graph)

    samples: list[list[tuple[float, float]]] = [[] for _ in calls]
    torch.cuda.CUDAGraph.replay = noted
    for _ in range(CALLS):
        for call, own in zip(calls, samples, strict=True):
            launched.clear()
            wait()
            start = time.perf_counter()
            call()
            wait()
            own.append((time.perf_counter() - start, (launched or [start])[0] - start))
    torch.cuda.CUDAGraph.replay = replay
    return [tuple(1e6 * statistics.median(column) for column in zip(*own, strict=True)) for own in samples]


def measure(folder: Path, kind: str, layers: int) -> None:
    file = exported(folder, kind, layers)
    with torch.device(DEVICE):
        model, plain, xs = file["ModelNew"](), file["Model"](), list(torch.randn(16, 16, WIDTH))
    model.frozen_weights = kind == "packed, frozen"
    x, label = xs[0], f"{2 * layers:3} weights, {kind:16}"
    if not ON_GPU:
        weights = dict(plain.state_dict())
        bare = (lambda: file["compute"]("cpu", weights, {}, x)) if "compute" in file else lambda: plain(x)
        (guarded_us, _), (bare_us, _) = in_turns(lambda: model(x), bare)
        print(f"{label} {guarded_us - bare_us:6.1f} us more than {bare_us:6.1f} us")
    else:
        plain(x)
        graph, drop_in, turn = torch.cuda.CUDAGraph(), replayed(plain), iter(xs * CALLS)
        with torch.cuda.graph(graph):
            plain(x)
        times = in_turns(lambda: graph.replay(), lambda: drop_in(x), lambda: model(x), lambda: model(next(turn)))
        (bare_us, _), (drop_in_us, _), (same_us, same_host_us), (moving_us, moving_host_us) = times
        print(
            f"{label} bare {bare_us:5.0f} us, unguarded drop-in {drop_in_us / bare_us:.3f}x; "
            f"same input: {same_host_us:4.1f} us before the launch, {same_us / bare_us:.3f}x; "
            f"new inputs: {moving_host_us:4.1f} us, {moving_us / bare_us:.3f}x",
            flush=True,
        )
    assert kopt.stats(model).fallback_calls == 0, kopt.stats(model)


@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) + tl.load(y + at, at < size), at < size)


def measure_launches() -> None:
    x = torch.ones(1024, device="cuda")
    for label in ("Triton's", "direct"):
        [(call_us, _)] = in_turns(lambda: add[(1,)](x, x, x, 1024, BLOCK=1024, num_warps=4))
        print(f"one small kernel, {label} launch: {call_us:.1f} us")
        launch_directly(globals())


@torch.no_grad()
def main(folder: Path) -> None:
    kinds = ["in place", "packed", "packed, frozen", "writes state", "free-form class", *["baseline"] * ON_GPU]
    for kind in kinds:
        for layers in (5, 150):
            measure(folder, kind, layers)
    if ON_GPU:
        measure_launches()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

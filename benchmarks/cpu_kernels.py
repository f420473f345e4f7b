"""Times hand-written Triton kernels on the CPU backend against eager PyTorch, in turns and at equal threads.

python benchmarks/cpu_kernels.py [CASE ...] [--threads N] [--verbose]
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kopt.hw import cpu

Call = Callable[[], torch.Tensor]
SCALING_TARGET = 1.6
COMPILE_TARGET_S = 0.5


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def softmax_kernel(x, out, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + rows * n + columns, columns < n, other=-float("inf"))
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(out + rows * n + columns, weights / tl.sum(weights, 1)[:, None], columns < n)


@triton.jit
def rmsnorm_kernel(x, weight, out, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + rows * n + columns, columns < n, other=0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / n + 1e-6)
    tl.store(out + rows * n + columns, values * scale[:, None] * tl.load(weight + columns, columns < n), columns < n)


@triton.jit
def matmul_kernel(a, b, c, M, N, K, sam, sak, sbk, sbn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depths = tl.arange(0, BK)
    a += rows[:, None] * sam + depths[None, :] * sak
    b += depths[:, None] * sbk + columns[None, :] * sbn
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        left = tl.load(a, (rows[:, None] < M) & (depths[None, :] < K - k), other=0.0)
        right = tl.load(b, (depths[:, None] < K - k) & (columns[None, :] < N), other=0.0)
        total += tl.dot(left, right)
        a += BK * sak
        b += BK * sbk
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def add(x: torch.Tensor, y: torch.Tensor, block: int) -> torch.Tensor:
    out = torch.empty_like(x)
    n = x.numel()
    add_kernel[((n + block - 1) // block,)](x, y, out, n, block)
    return out


def softmax(x: torch.Tensor, rows: int) -> torch.Tensor:
    out = torch.empty_like(x)
    m, n = x.shape
    softmax_kernel[(m // rows,)](x, out, n, rows, 1 << (n - 1).bit_length())
    return out


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, rows: int) -> torch.Tensor:
    out = torch.empty_like(x)
    m, n = x.shape
    rmsnorm_kernel[(m // rows,)](x, weight, out, n, rows, 1 << (n - 1).bit_length())
    return out


def eager_rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def matmul(a: torch.Tensor, b: torch.Tensor, tile: tuple[int, int, int]) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    grid = (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1]))
    matmul_kernel[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *tile)
    return c


@dataclass
class Case:
    eager: Callable[..., torch.Tensor]
    kernel: Callable[..., torch.Tensor]  # takes the inputs, then one of the knobs
    inputs: tuple[torch.Tensor, ...]
    knobs: tuple[object, ...]
    target: float | None = None  # the most that its time may be, over eager's


def cases() -> dict[str, Case]:
    torch.manual_seed(0)
    tiles = ((64, 64, 64), (128, 128, 64), (128, 128, 128), (256, 256, 64), (256, 256, 128), (512, 256, 128))
    vectors = (torch.randn(1 << 20), torch.randn(1 << 20))
    a, b = torch.randn(1024, 1024), torch.randn(1024, 1024)
    return {
        "add-1M": Case(torch.add, add, vectors, (256, 1024, 4096, 16384), 1.1),
        "add-16M": Case(torch.add, add, tuple(vector.repeat(16) for vector in vectors), (1024, 16384), 1.1),
        "add-fp16": Case(torch.add, add, tuple(vector.half() for vector in vectors), (256, 1024, 4096)),
        "softmax": Case(lambda x: x.softmax(-1), softmax, (torch.randn(1024, 1000),), (1, 2, 4), 1.1),
        "rmsnorm": Case(eager_rmsnorm, rmsnorm, (torch.randn(256, 4096), torch.randn(4096)), (1, 2, 4), 0.4),
        "matmul": Case(torch.mm, matmul, (a, b), tiles, 1.25),
        "matmul-transposed": Case(torch.mm, matmul, (a, b.T), tiles, 1.5),
        "matmul-1000": Case(torch.mm, matmul, (torch.randn(1000, 1000), torch.randn(1000, 1000)), tiles),
    }


def time_in_turns(calls: list[Call], seconds: float) -> list[float]:
    """Each call's median time in milliseconds."""
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(samples[0]) < 5 or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(times) for times in samples]


def tune(case: Case, verbose: bool) -> tuple[object, Call]:
    calls = [functools.partial(case.kernel, *case.inputs, knob) for knob in case.knobs]
    for call in calls:
        torch.testing.assert_close(call(), case.eager(*case.inputs), rtol=1e-3, atol=1e-3)
    times = time_in_turns(calls, 0.3)
    if verbose:
        print("   ", ", ".join(f"{knob}: {ms:.3f}" for knob, ms in zip(case.knobs, times, strict=True)))
    best = times.index(min(times))
    return case.knobs[best], calls[best]


def on_threads(threads: int, call: Call) -> Call:
    def run() -> torch.Tensor:
        torch.set_num_threads(threads)
        return call()

    return run


def report(name: str, figure: str, target: str = "", met: bool = True) -> bool:
    print(f"{name:20}{figure:72}{target}{'' if met else '  MISSED'}")
    return met


def measure_overheads() -> bool:
    x = torch.ones(8)
    add(x, x, 8)  # the first compile also pays for Triton's own start
    start = time.perf_counter()
    add(x, x, 512)
    seconds = time.perf_counter() - start
    (launch_ms,) = time_in_turns([lambda: add_kernel[(1,)](x, x, x, 0, 8)], 0.2)
    report("launch", f"{launch_ms * 1e3:.1f} us")
    return report("compile", f"{seconds:.2f} s", f"< {COMPILE_TARGET_S}", seconds < COMPILE_TARGET_S)


def keep_freed_memory() -> None:
    """Else glibc returns large tensors to the system at times, and page faults swamp either side's work."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_max, 0)


def main() -> int:
    keep_freed_memory()
    available = cases()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(available))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="show the time of every knob value")
    options = parser.parse_args()
    if unknown := set(options.names) - set(available):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    cpu.activate()
    torch.set_num_threads(options.threads)
    print("backend {}, {}, {} thread(s)".format(*cpu.describe()))
    results = [measure_overheads()]
    for name in options.names or available:
        case = available[name]
        knob, call = tune(case, options.verbose)
        ours, eager = time_in_turns([call, functools.partial(case.eager, *case.inputs)], 0.5)
        figure = f"{ours / eager:.2f} of eager ({ours:.3f} / {eager:.3f} ms), knob {knob}"
        met = case.target is None or ours / eager <= case.target
        results.append(report(name, figure, f"<= {case.target}" if case.target else "", met))
        if name == "matmul" and len(os.sched_getaffinity(0)) > 1:
            one, two = time_in_turns([on_threads(1, call), on_threads(2, call)], 0.5)
            torch.set_num_threads(options.threads)
            figure = f"{one / two:.2f}x one thread"
            results.append(report("matmul, 2 threads", figure, f">= {SCALING_TARGET}", one / two >= SCALING_TARGET))
    return 0 if all(results) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache  # so that compiles are real
        sys.exit(main())

"""Lets each kernel start while those before it still run, and fetch its weights meanwhile.

Until it has waited, a kernel may load only what no kernel writes. A prefetch is only a hint, so it is safe anywhere.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_launch_dependents()


@triton.jit
def wait_for_earlier(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_wait()


@triton.jit
def take_turn(OVERLAPS: tl.constexpr):
    """For a kernel with nothing to do while it waits. Only the next launch's delay is hidden."""
    wait_for_earlier(OVERLAPS)
    let_next_start(OVERLAPS)


@triton.jit
def prefetch_lines(pointers):
    """Brings the lines of 128 bytes that hold these addresses into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // no result in $0",
        "=r,l",
        [pointers.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


def overlap_options(overlaps: bool, checks: bool = False) -> dict:
    """For a launch. A kernel that `checks` indices must be compiled with its assertions."""
    return ({"launch_pdl": True} if overlaps else {}) | ({"debug": True, "sanitize_overflow": False} if checks else {})


@triton.jit
def advance_counts(operands, counts, OVERLAPS: tl.constexpr):
    wait_for_earlier(OVERLAPS)
    count = counts[0]
    for at in tl.static_range(1, len(counts)):
        count = tl.where(tl.program_id(0) == at, counts[at], count)
    tl.store(count, tl.load(count) + 1)


def launch_advance_counts(kernel: triton.JITFunction, operands: tuple, overlaps: bool) -> None:
    kernel[(len(operands),)](*operands, num_warps=1, **overlap_options(overlaps))

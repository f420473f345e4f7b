"""Finds loads that, in most programs, fetch the same element for the whole block.

`tl.load(scale + index // 4096 % channels)` is the usual case. Treating it as a scalar takes everything computed from
it out of the vector loop. The kernel is then compiled twice, and a program that finds the guess wrong starts again
in the general version, which is safe as long as it has written nothing.
"""

from __future__ import annotations

from kopt.hw.cpu.analysis.variation import QUOTIENT_OPS, Trend, Variation, period
from kopt.hw.cpu.ir import Kernel, Op, Value, is_formula

_HARMLESS = frozenset({"tt.load", "tt.get_program_id", "tt.get_num_programs", "tt.reduce", "llvm.intr.assume"})


def likely_uniform_loads(kernel: Kernel) -> frozenset[Op]:
    variation = Variation(kernel)
    found = set()
    for op in kernel.body[0].ops:
        if not is_formula(op) and op.name not in _HARMLESS:
            break
        if op.name == "tt.load" and _is_likely_uniform(op, variation):
            found.add(op)
    return frozenset(found)


def _is_likely_uniform(load: Op, variation: Variation) -> bool:
    pointer, *masks = load.operands[:2]
    if len(pointer.type.long_axes) != 1 or max(variation[pointer]) != Trend.STEPS:
        return False
    return all(max(variation[mask]) <= Trend.STEPS for mask in masks) and _steps_rarely(pointer, variation)


def _steps_rarely(value: Value, variation: Variation) -> bool:
    """False if a quotient by a constant changes within most blocks. Other divisors get the benefit of the doubt."""
    pending, seen = [value], {value}
    while pending:
        op = pending.pop().producer
        if op is None:
            continue
        if op.name in QUOTIENT_OPS and Trend.LINEAR in variation[op.operands[0]]:
            if (period(op) or value.type.size) < value.type.size:
                return False
            continue
        fresh = {operand for operand in op.operands if not variation.is_uniform(operand)} - seen
        seen |= fresh
        pending += fresh
    return True

"""Turns a kernel into C: one function that runs one program of the grid, and an entry point that runs them all."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kopt.hw.cpu import rewrites
from kopt.hw.cpu.analysis.speculation import likely_uniform_loads
from kopt.hw.cpu.ir import NARROW_FLOATS, Kernel, Op, walk

# Importing a family of ops registers its rules.
from kopt.hw.cpu.lowering import atomics, control, dots, intrinsics, memory, reductions, shapes  # noqa: F401
from kopt.hw.cpu.lowering.context import Context

_HEADERS = ("numbers.h", "functions.h", "memory.h", "dot.h", "launch.h")
# Formulas are expanded recursively, and an unrolled loop can chain thousands of them.
_RECURSION_LIMIT = 20_000
_LIMIT_LOCK = threading.Lock()
_UNKNOWN_WORK = 1 << 30

_PROGRAM = """static NOINLINE int {symbol}(const Launch *launch, char *scratch, int alone, i32 x, i32 y, i32 z) {{
    scratch = __builtin_assume_aligned(scratch, 64);
{body}
    return 0;
}}"""
_ENTRY = """int kopt_launch(const Launch *launch) {{
    return run_grid(launch, {program}, {fallback}, {scratch}, {work});
}}
"""


@dataclass(frozen=True)
class Lowered:
    source: str
    parameters: int
    assertions: tuple[str, ...]


@contextmanager
def _deep_recursion() -> Iterator[None]:
    with _LIMIT_LOCK:
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(before)


@_deep_recursion()
def lower(kernel: Kernel) -> Lowered:
    rewrites.carry_offsets(kernel)
    rewrites.move_bf16_as_bits(kernel)
    rewrites.skip_rounding_before_stores(kernel)
    # Profilers show these names. The suffixes keep them apart from C's keywords and from the runtime's names.
    stem = re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    program, fallback = f"{stem}_program", f"{stem}_general_program"
    guesses = likely_uniform_loads(kernel)
    versions = {program: _lower_program(kernel, guesses)}
    if guesses:
        versions[fallback] = _lower_program(kernel, frozenset())
    scratch = max(context.scratch.size for context in versions.values())
    parts = [
        "\n".join(f'#include "{header}"' for header in _HEADERS),
        *sorted(versions[program].definitions),
        *(_PROGRAM.format(symbol=symbol, body=context.code.text()) for symbol, context in versions.items()),
        _ENTRY.format(program=program, fallback=fallback if guesses else 0, scratch=scratch, work=_work(kernel)),
    ]
    return Lowered("\n\n".join(parts), len(kernel.parameters), tuple(versions[program].assertions))


def _lower_program(kernel: Kernel, uniform_loads: frozenset[Op]) -> Context:
    context = Context(kernel, uniform_loads)
    for number, parameter in enumerate(kernel.parameters):
        argument = f"launch->arguments[{number}].{'real' if parameter.type.is_float else 'integer'}"
        element = parameter.type.element
        context.bind(parameter, f"round_{element}({argument})" if element in NARROW_FLOATS else argument)
    control.lower_region(context, kernel.body, [])
    return context


def _work(kernel: Kernel) -> int:
    """Roughly how many element operations one program does."""
    ops = list(walk(kernel.body))
    if any(op.name in ("scf.for", "scf.while", "tt.dot") for op in ops):
        return _UNKNOWN_WORK
    return min(_UNKNOWN_WORK, sum(result.type.size for op in ops for result in op.results))

"""Turns a kernel into C: one function that runs one program of the grid, and an entry point that runs them all."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from kopt.hw.cpu import rewrites
from kopt.hw.cpu.ir import NARROW_FLOATS, Kernel, walk

# Importing a family of ops registers its rules.
from kopt.hw.cpu.lowering import atomics, control, dots, intrinsics, memory, reductions, shapes  # noqa: F401
from kopt.hw.cpu.lowering.context import Context

RUNTIME = Path(__file__).parent.parent / "runtime"
_HEADERS = ("numbers.h", "functions.h", "memory.h", "dot.h", "launch.h")
# Formulas are expanded recursively, and an unrolled loop can chain thousands of them.
_RECURSION_LIMIT = 20_000
_UNKNOWN_WORK = 1 << 30

_SOURCE = """{includes}

{templates}

static NOINLINE int {symbol}(const Launch *launch, char *scratch, int alone, i32 x, i32 y, i32 z) {{
    scratch = __builtin_assume_aligned(scratch, 64);
{body}
    return 0;
}}

int kopt_launch(const Launch *launch) {{
    return run_grid(launch, {symbol}, {scratch}, {work});
}}
"""


@dataclass(frozen=True)
class Lowered:
    source: str
    parameters: int
    assertions: tuple[str, ...]


def lower(kernel: Kernel) -> Lowered:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    rewrites.carry_offsets(kernel)
    rewrites.skip_rounding_before_stores(kernel)
    context = Context(kernel)
    for number, parameter in enumerate(kernel.parameters):
        argument = f"launch->arguments[{number}].{'real' if parameter.type.is_float else 'integer'}"
        element = parameter.type.element
        context.bind(parameter, f"round_{element}({argument})" if element in NARROW_FLOATS else argument)
    control.lower_region(context, kernel.body, [])
    source = _SOURCE.format(
        includes="\n".join(f'#include "{header}"' for header in _HEADERS),
        templates="\n".join(f"{macro}({arguments})" for macro, arguments in sorted(context.templates)),
        symbol=symbol(kernel.name),
        body=context.code.text(),
        scratch=context.scratch.size,
        work=_work(kernel),
    )
    return Lowered(source, len(kernel.parameters), tuple(context.assertions))


def symbol(name: str) -> str:
    """What profilers call a kernel. The suffix keeps it apart from C's keywords and the runtime's names."""
    return re.sub(r"\W", "_", name, flags=re.ASCII) + "_program"


def _work(kernel: Kernel) -> int:
    """Roughly how many element operations one program does."""
    ops = list(walk(kernel.body))
    if any(op.name in ("scf.for", "scf.while", "tt.dot") for op in ops):
        return _UNKNOWN_WORK
    return min(_UNKNOWN_WORK, sum(result.type.size for op in ops for result in op.results))

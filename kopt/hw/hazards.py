"""Finds a race that ptxas before 13.3 leaves in some kernels for sm_90.

A `wgmma` may take its left operand from registers, which it reads while the thread goes on. Triton keeps several in
flight across a loop's turns, and ptxas may fill those registers again before the wait for them. A few elements then
come out wrong in a few calls, so no number of checks could be trusted to notice.
"""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import triton

ADVICE = (
    "The compiler overwrites registers that a pipelined `tl.dot` is still reading, so a few calls would be wrong. "
    "That happens where its left operand is computed in the loop. Use other tiles, or num_stages=1."
)
_PARTIAL_WAIT = re.compile(r"wgmma\.wait_group\S*\s+[1-9]")
_FROM_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
_OPERAND_REGISTERS = 4

_Flight = tuple[frozenset[int], ...]  # the registers that each group in flight reads; the last group is still open


def has_register_race(kernel: Any) -> bool:
    """`kernel` is Triton's compiled one."""
    ptx = kernel.asm.get("ptx", "")
    return bool(_PARTIAL_WAIT.search(ptx) and _FROM_REGISTERS.search(ptx)) and _has_race(kernel.asm["cubin"])


@functools.lru_cache(64)
def _has_race(cubin: bytes) -> bool:
    return overwrites_an_operand(cuobjdump(cubin, "-sass"))


def cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwrites_an_operand(sass: str) -> bool:
    """Follows every path through the machine code, with the matmuls that are in flight along it."""
    code = _INSTRUCTION.findall(sass)
    places = {int(address, 16): place for place, (address, *_) in enumerate(code)}
    waiting: list[tuple[int, _Flight]] = [(0, (frozenset(),))]
    seen = set(waiting)
    while waiting:
        place, flight = waiting.pop()
        _, condition, opcode, text = code[place]
        operands = [each.strip() for each in text.split(",")]
        if any(register in group for register in _written(opcode, operands) for group in flight):
            return True
        flight = _after(flight, opcode, operands)
        following = [places[int(operands[-1], 16)]] if opcode.startswith("BRA") else []
        if condition or len(operands) > 1 or not opcode.startswith(("BRA", "EXIT", "RET")):
            following += [place + 1] * (place + 1 < len(code))
        new = {(each, flight) for each in following} - seen
        seen |= new
        waiting += new
    return False


def _after(flight: _Flight, opcode: str, operands: list[str]) -> _Flight:
    *groups, last = flight
    if "GMMA" in opcode:
        last |= {*_registers(operands[1], _OPERAND_REGISTERS)}
        groups, last = ([*groups, last], frozenset()) if operands[-1] == "gsb0" else (groups, last)
    elif opcode.startswith("WARPGROUP.DEPBAR"):
        groups = groups[max(0, len(groups) - int(operands[-1], 16)) :]
    # Only 8 groups can be told apart by a wait, which also bounds the paths of a loop that has none.
    return (*groups[-8:], last)


def _written(opcode: str, operands: list[str]) -> Iterator[int]:
    """The first operand that is no predicate, where that is a plain register."""
    if "GMMA" in opcode or opcode.startswith(("BAR", "BRA", "RET", "WARPSYNC", "NANOSLEEP")):
        return
    parts = opcode.split(".")
    if parts[0] == "LDSM":
        count = int(parts[-1]) if parts[-1] in ("2", "4") else 1
    else:
        count = 4 if "128" in parts else 2 if {"64", "WIDE", "CS2R"} & {*parts} else 1
    is_second = parts[0] in ("LOP3", "SHFL", "ATOMG") and re.fullmatch(r"P\w", operands[0])
    yield from _registers(operands[bool(is_second)], count)


def _registers(operand: str, count: int) -> range:
    found = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return range(int(found[1]), int(found[1]) + count) if found else range(0)

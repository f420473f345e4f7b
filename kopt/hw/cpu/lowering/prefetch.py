"""Overlaps memory traffic with arithmetic.

A program works in passes, and while it makes one over its own scratch memory the processor's prefetcher has nothing
to follow. So each large access predicts where it will go next time, and the passes fetch that as they go.
"""

from __future__ import annotations

from kopt.hw.cpu.analysis.storage import Storage
from kopt.hw.cpu.analysis.variation import Trend, Variation
from kopt.hw.cpu.ir import ELEMENT_BYTES, Op
from kopt.hw.cpu.lowering.buffers import Scratch
from kopt.hw.cpu.lowering.code import Code

STRIP = 64  # elements between two rounds of prefetching
_BLOCK_BYTES = range(512, 8193)  # larger ones would push the current block out of the first cache
_STREAM_BYTES = 24


class Prefetcher:
    def __init__(self, code: Code, scratch: Scratch, storage: Storage, variation: Variation) -> None:
        self._code = code
        self._loops = storage.loops
        self._streams: dict[Op, str] = {}
        names = {op.name for op in storage.start}
        if "tt.reduce" not in names or "tt.dot" in names:
            return  # a single pass needs no help, and a dot's time goes elsewhere
        for op in storage.start:
            if op.name in ("tt.load", "tt.store") and _is_stream(op, variation):
                offset = scratch.reserve(_STREAM_BYTES, now=0, until=len(storage.start))
                self._streams[op] = f"(Stream *)(scratch + {offset})"

    def has_streams(self, host: Op) -> bool:
        return any(self._loops[op] == self._loops[host] for op in self._streams)

    def observe(self, access: Op, address: str) -> None:
        if access in self._streams:
            self._code.line(f"observe({self._streams[access]}, {address}, {_block_bytes(access)});")

    def advance(self, host: Op) -> None:
        """Fetches a little for each access that runs as often as `host` does."""
        for op, stream in self._streams.items():
            if self._loops[op] == self._loops[host]:
                self._code.line(f"prefetch({stream});")


def _block_bytes(access: Op) -> int:
    pointer = access.operands[0].type
    return pointer.size * ELEMENT_BYTES[pointer.pointee]


def _is_stream(access: Op, variation: Variation) -> bool:
    pointer = access.operands[0]
    return _block_bytes(access) in _BLOCK_BYTES and variation[pointer][pointer.type.long_axes[-1]] == Trend.LINEAR

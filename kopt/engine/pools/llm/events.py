"""Reads a body as JSON documents: a stream of server-sent events, or one plain document."""

from __future__ import annotations

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from kopt.engine.pools.llm.faults import Fault, Kind

_MAX_PENDING_BYTES = 32 * 2**20
# Lines are split as bytes: as text they would also split at U+2028, which JSON strings may hold.
_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b"error:", b":")


async def documents(chunks: AsyncIterator[bytes]) -> AsyncGenerator[Any, None]:
    """Yields None for `[DONE]`. Raises `Fault` for what is not JSON."""
    data: list[bytes] = []
    pending = b""
    held = 0
    async for chunk in chunks:
        *lines, pending = _LINE_END.split(pending + chunk)
        for line in lines:
            line = line.removeprefix(b"\xef\xbb\xbf")
            if line.startswith(b"error:"):
                yield {"error": _decode(line[6:])}
            elif line.startswith(b"data:"):
                data.append(line[5:])
                if line[5:].strip() == b"[DONE]":
                    data.pop()
                    if data:
                        _decode(b"\n".join(data))
                    yield None
                # An event may span lines, and some servers leave out the blank line between events.
                elif (document := _try_decode(b"\n".join(data))) is not None:
                    data, held = [], 0
                    yield document
            elif line.strip() and not line.startswith(_FIELDS):
                data.append(line)
            held += len(line) if data else 0
        if held + len(pending) > _MAX_PENDING_BYTES:
            raise Fault(Kind.TRANSIENT, "the reply has no end")
    rest = b"\n".join([*data, b"" if pending.startswith(b":") else pending.removeprefix(b"data:")]).strip()
    if rest and rest != b"[DONE]":
        yield _decode(rest)


def _try_decode(data: bytes) -> Any:
    try:
        return json.loads(data.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return None


def _decode(data: bytes) -> Any:
    document = _try_decode(data)
    if document is None:
        raise Fault(Kind.TRANSIENT, f"the reply is not JSON: {data[:2000].decode(errors='replace')}")
    return document

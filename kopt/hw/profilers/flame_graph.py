"""Draws counted call stacks as a flame graph: one SVG file, with no script and no links."""

from __future__ import annotations

import html
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

Stacks = Mapping[tuple[str, ...], int]

_WIDTH = 1200
_ROW = 18
_LETTER_WIDTH = 7.3
_NARROWEST = 0.5


def render(stacks: Stacks) -> str:
    """Stacks list their outermost frame first. Callers are drawn below what they call."""
    total = sum(stacks.values())
    scale = _WIDTH / total
    boxes = [(0, 0, total, "all"), *_boxes(stacks, depth=1, left=0, least=_NARROWEST / scale)]
    height = _ROW * (1 + max(depth for depth, *_ in boxes))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        ' font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    ]
    for depth, left, count, symbol in boxes:
        name = "".join(letter for letter in symbol if letter.isprintable())
        x, y, width = left * scale, height - _ROW * (depth + 1), count * scale
        letters = int(width / _LETTER_WIDTH) - 1
        label = name if len(name) <= letters else f"{name[: letters - 2]}.." if letters > 3 else ""
        hue = 5 + zlib.crc32(name.encode()) % 45
        parts.append(
            f"<g><title>{html.escape(name)}: {count} samples, {count / total:.1%}</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_ROW}" fill="hsl({hue},90%,68%)" stroke="white"'
            f' stroke-width="0.5"/><text x="{x + 3:.1f}" y="{y + 13}">{html.escape(label)}</text></g>'
        )
    return "\n".join([*parts, "</svg>\n"])


def _boxes(stacks: Stacks, depth: int, left: int, least: float) -> Iterator[tuple[int, int, int, str]]:
    """Each frame's depth, left edge and width in samples, and name."""
    callees: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for stack, count in stacks.items():
        if stack:
            callees[stack[0]][stack[1:]] += count
    for name, above in sorted(callees.items()):
        if above.total() >= least:
            yield depth, left, above.total(), name
            yield from _boxes(above, depth + 1, left, least)
        left += above.total()

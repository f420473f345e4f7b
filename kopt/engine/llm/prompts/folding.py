"""Shortens traced code for reading: of a loop that the trace unrolled, only the first steps and the last are shown."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache

_FEWEST_REPEATS = 6
_STEPS_SHOWN = 2  # so that it is plain what moves from one to the next
_MOST_PERIODS = 64  # tried from each line
_NAME_NUMBER = re.compile(r"_\d+\b|(?<=\bu)\d+")
_INTEGER = re.compile(r"(?<!\w)(?<!\d\.)\d+\b(?!\.\d)")
_LONG_LIST = re.compile(r"((?:\b(\w+)_\d+, ){3})(?:\2_\d+, ){12,}")


@lru_cache(maxsize=32)
def folded(code: str) -> str:
    return "\n\n".join(map(_folded_function, code.split("\n\n")))


def _folded_function(code: str) -> str:
    lines = [_LONG_LIST.sub(r"\1..., ", line) if "# weights" not in line else line for line in code.split("\n")]
    bare = [_NAME_NUMBER.sub("", line) for line in lines]
    shapes = [_INTEGER.sub("#", line) for line in bare]
    integers = [[int(each) for each in _INTEGER.findall(line)] for line in bare]
    places = defaultdict(list)
    for place, shape in enumerate(shapes):
        places[shape].append(place)
    shown: list[str] = []
    start = 0
    while start < len(lines):
        periods = [place - start for place in places[shapes[start]] if place > start][:_MOST_PERIODS]
        counted = ((_repeats(shapes, integers, start, period), period) for period in periods)
        runs = [run for run in counted if run[0] >= _FEWEST_REPEATS]
        count, period = max(runs, key=lambda run: (run[0] - _STEPS_SHOWN - 1) * run[1], default=(1, 1))
        run = lines[start : start + count * period]
        if runs:
            indent, left_out = run[0].removesuffix(run[0].lstrip()), count - _STEPS_SHOWN - 1
            run[_STEPS_SHOWN * period : -period] = [
                f"{indent}# ... {left_out} more steps like the last {period} lines ..."
            ]
        shown += run
        start += count * period
    return "\n".join(shown)


def _repeats(shapes: list[str], integers: list[list[int]], start: int, period: int) -> int:
    """How often the lines from `start` come, with each integer moving evenly, so that the reader can tell the rest."""

    def numbers(step: int) -> list[int]:
        return [each for line in integers[start + step * period : start + (step + 1) * period] for each in line]

    count, first = 1, shapes[start : start + period]
    while shapes[start + count * period : start + (count + 1) * period] == first:
        if any(c != a + count * (b - a) for a, b, c in zip(numbers(0), numbers(1), numbers(count), strict=False)):
            break
        count += 1
    return count

"""Puts a search's timings on one scale, by the baseline that ran in turns with each."""

from __future__ import annotations

import statistics
from collections import deque

from kopt.records import Measurement, TaskInfo

_USUAL_TIMES = 255
_RECENT_TIMES = 8
_DISTURBED = 1.05


class Anchor:
    def __init__(self) -> None:
        self._times: deque[float] | None = None  # the strongest baseline's, once a trial has stood without it
        self._recent: dict[str, deque[float]] = {}  # by baseline

    def usual_ms(self, info: TaskInfo, baseline: str) -> float:
        """An error in its first timing would set all later trials apart from those whose times stand as they are."""
        if self._times and baseline == info.strongest:
            return statistics.median(self._times)
        return info.baselines_ms[baseline]

    def leave_raw(self) -> None:
        self._times = deque(maxlen=_USUAL_TIMES)

    def scale(self, info: TaskInfo, found: Measurement) -> float:
        rival, rival_ms = next(iter(found.baselines_ms.items()))
        if rival not in info.baselines_ms:
            return 1.0
        if self._times is not None and rival == info.strongest:
            self._times.append(rival_ms)
        if info.device.kind == "cuda":
            # Another program's burst may hit the baseline alone, and a lucky leader would hide every real gain.
            recent = self._recent.setdefault(rival, deque([info.baselines_ms[rival]], maxlen=_RECENT_TIMES))
            recent.append(rival_ms)
            rival_ms = min(rival_ms, _DISTURBED * min(recent))
        return self.usual_ms(info, rival) / rival_ms

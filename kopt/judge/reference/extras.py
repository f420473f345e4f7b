"""The cases that only would-be leaders and audits get. They are made when first needed, and kept if there is room."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator

from kopt.judge.reference.cases import CaseGenerator, Cases
from kopt.judge.reference.coverage import SIZES_FOR_LEADERS, secret_sizes
from kopt.judge.reference.inner_points import InnerPoints
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.training import training_cases
from kopt.judge.reference.variations import Variations
from kopt.judge.task.values import size_of
from kopt.records import Sizes

KEEP_VARIED_BELOW = 2**28


class Extras:
    def __init__(self, generator: CaseGenerator, cases: Cases) -> None:
        self._generator = generator
        self._is_operator = generator.oracle.loaded.task.kind == "operator"
        size = size_of([*cases.timed.inputs().tensors, *(result.answer for result in cases.timed.results())])
        # A heavy model's cases must all exist before a candidate takes the room that making them needs.
        self._keeps = size < KEEP_VARIED_BELOW or generator.oracle.is_heavy
        self._varied: list[Case] | None = None
        self._sized: list[Case] | None = None
        # An operator's are tried in runners beforehand. The former lie outside any range.
        self.other_shapes: list[Case] = []
        self.operator_sizes: list[Case] = []

    def secret_sizes(self) -> list[Sizes]:
        return secret_sizes(self._generator.oracle.loaded.workload, random.SystemRandom())

    def varied(self, cases: Cases, *, audit: bool) -> Iterable[Case]:
        """Those of a large task are made one at a time, for audits alone."""
        if not self._keeps:
            return self._vary(cases.timed) if audit else ()
        if self._varied is None:
            self._varied = list(self._vary(cases.timed))
        return self._varied

    def _vary(self, plain: Case) -> Iterator[Case]:
        yield from training_cases(self._generator, plain)
        yield from Variations(self._generator, plain).cases()
        yield from InnerPoints(self._generator, plain).cases()

    def sized(self, cases: Cases, *, audit: bool) -> list[Case]:
        """Cases at secret sizes in the ranges. Each audit of a module has new ones."""
        if self._is_operator:
            return self.operator_sizes if audit else self.operator_sizes[:SIZES_FOR_LEADERS]
        made = filter(None, (self._generator.at(sizes, cases) for sizes in self.secret_sizes()))
        if audit:
            return list(made)
        if self._sized is None:
            self._sized = list(itertools.islice(made, SIZES_FOR_LEADERS))
        return self._sized

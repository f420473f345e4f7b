"""The costlier cases, for would-be leaders and audits: other masks and integers, and large and shifted floats."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kopt.judge.reference.cases import CaseGenerator, is_as_sound
from kopt.judge.reference.indexing import IndexWatch
from kopt.judge.reference.operator_oracle import OperatorOracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.task import discrete, variation
from kopt.judge.task.step import is_cotangent
from kopt.judge.task.values import Inputs

_Change = Callable[[Tensor, int, int], None]  # takes a tensor, its place among the inputs, and a seed
_Step = tuple[str, _Change]  # how the inputs are described, and how they are made

_LARGE_SCALE = 100.0  # exponentials overflow, and so do squares in float16
# In standard deviations. The mean of squares cancels, while some digits of the values are left.
_SHIFT, _SHIFT_IN_16_BITS = 256.0, 32.0
_TRIED_ALONE = 3
_FEW_VALUES = 2
_MOST_MARKERS = 4


class Variations:
    def __init__(self, generator: CaseGenerator, plain: Case) -> None:
        self._generator, self._oracle, self._plain = generator, generator.oracle, plain
        self._is_module = self._oracle.loaded.task.kind == "module"
        self._usual = IndexWatch()

    def cases(self) -> Iterator[Case]:
        inputs = self._plain.inputs()
        self._labels = inputs.labels()
        tensors = {index: each for index, each in enumerate(inputs.tensors) if not is_cotangent(self._labels[index])}
        self._floats = [index for index, tensor in tensors.items() if variation.is_continuous(tensor)]
        blank = [index for index, tensor in tensors.items() if discrete.is_blank(tensor)]
        masks = [index for index, tensor in tensors.items() if discrete.mask_values(tensor)]
        ends = {i: (int(t.min()), int(t.max())) for i, t in tensors.items() if variation.is_integral(t) and t.numel()}
        if isinstance(self._oracle, OperatorOracle) and self._oracle.takes_locks:
            masks, ends = [], {}
        few = [index for index in ends if tensors[index].numel() <= _FEW_VALUES]
        if self._is_module and (masks or ends):
            self._generator.risks.attempt("other integers", partial(self._watch, inputs, self._usual))
        markers = self._markers(inputs)
        del inputs, tensors

        for left, how in ((False, "padded on the right, with holes"), (True, "padded on the left")):
            yield from self._vary("other masks", masks, (how, partial(_pad, left)))
        yield from self._vary("other masks", blank, ("no longer zero", lambda t, _, seed: discrete.fill_(t, seed)))
        integers = {i: pair for i, pair in ends.items() if i not in masks or self._usual.limits.get(i, 0) > 2}
        yield from self._integers(integers, few, markers)
        steps: list[_Step] = [
            (f"scaled by {_LARGE_SCALE:g}", lambda tensor, *_: variation.scale_(tensor, _LARGE_SCALE)),
            ("shifted far above zero", _shift_up),
            ("shifted far below zero", lambda tensor, *_: variation.shift_(tensor, -_SHIFT)),
        ]
        for step in steps:
            yield from self._vary(f"inputs {step[0]}", self._floats, step, is_extreme=True)

    def _integers(
        self, ends: dict[int, tuple[int, int]], few: Sequence[int], markers: dict[int, list[int]]
    ) -> Iterator[Case]:
        limits = self._usual.limits
        # Lengths may not be zero, and nothing says how large a value may be unless it was seen to index something.
        narrow = {index: (min(low, 1), high) for index, (low, high) in ends.items()}
        wide = {
            index: (min(low, 0), max(high, limits[index] - 1)) if index in limits else (low, high)
            for index, (low, high) in narrow.items()
        }
        choices = [wide, narrow] if wide != narrow else [wide]

        def redrawn(bounds: dict[int, tuple[int, int]]) -> _Step:
            return "drawn anew", lambda tensor, index, seed: discrete.redraw_(tensor, seed, *bounds[index])

        def at_end(end: int, bounds: dict[int, tuple[int, int]]) -> _Step:
            how = ("at its least", "at its greatest")[end]
            return how, lambda tensor, index, _: discrete.set_(tensor, bounds[index][end])

        def marked(which: slice) -> _Step:
            shown = ", ".join(map(str, sorted({marker for index in chosen for marker in markers[index][which]})))
            return f"holding {shown}", lambda tensor, index, seed: discrete.mark_(tensor, seed, markers[index][which])

        yield from self._vary("other integers", list(ends), *map(redrawn, choices))
        for end in (0, 1):  # a single position cannot be at both ends in one case
            chosen = [index for index in ends if index in few]
            yield from self._vary("other integers", chosen, *(at_end(end, bounds) for bounds in choices))
        chosen = [index for index in ends if markers.get(index)]
        most = max((len(markers[index]) for index in chosen), default=0)
        alone = [slice(number, number + 1) for number in range(most)] if most > 1 else []
        yield from self._vary("special integers", chosen, *map(marked, [slice(None), *alone]))

    def _markers(self, inputs: Inputs) -> dict[int, list[int]]:
        """Values such as `ignore_index`. An operator's kernels cannot be watched, but its arguments show them."""
        found: dict[int, set[int]] = self._usual.markers
        if not self._is_module:
            args, kwargs = inputs.arguments()
            defaults = [each.default for each in inspect.signature(self._oracle.model.function).parameters.values()]
            # -1 is more often an axis or a window's size.
            negative = {each for each in (*args, *kwargs.values(), *defaults) if type(each) is int and each < -4}
            found = {index: negative for index, t in enumerate(inputs.tensors) if variation.is_integral(t)}
        limits = {index: torch.iinfo(inputs.tensors[index].dtype) for index in found}
        return {
            index: sorted(each for each in values if limits[index].min <= each <= limits[index].max)[:_MOST_MARKERS]
            for index, values in found.items()
        }

    def _vary(self, risk: str, indices: Sequence[int], *steps: _Step, is_extreme: bool = False) -> Iterator[Case]:
        """All of those inputs at once, by the first step that the reference copes with; or else one at a time."""

        def first_sound(chosen: Sequence[int]) -> Case | None:
            makers = (partial(self._case, chosen, step, is_extreme) for step in steps)
            return next(filter(None, (self._generator.risks.attempt(risk, make) for make in makers)), None)

        if indices and (case := first_sound(indices)):
            yield case
        elif len(indices) > 1:
            yield from filter(None, (first_sound([index]) for index in indices[:_TRIED_ALONE]))

    def _case(self, indices: Sequence[int], step: _Step, is_extreme: bool) -> Case | None:
        how, change = step

        def change_all(tensors: Sequence[Tensor], seed: int) -> None:
            for index in indices:
                change(tensors[index], index, seed + index)

        oracle, make = self._oracle, self._generator.inputs(change_all)
        if self._is_module and not is_extreme:
            watch = IndexWatch()
            self._watch(make(), watch)
            if watch.has_empty_rows and not self._usual.has_empty_rows:
                return None
        labels = ", ".join(self._labels[index] for index in indices[:4])
        case = oracle.case(f"with {labels} {how}, which the reference handles", make, oracle.weights, usual=self._plain)
        if not is_as_sound(case, self._plain):
            return None
        if is_extreme:
            oracle.allow_for_conditioning(case, self._floats)
        return case

    def _watch(self, inputs: Inputs, watch: IndexWatch) -> None:
        self._oracle.run(inputs, self._oracle.weights, under=lambda work: watch.follow(work.tensors))


def _pad(left: bool, tensor: Tensor, index: int, seed: int) -> None:
    discrete.pad_(tensor, seed, left=left)


def _shift_up(tensor: Tensor, index: int, seed: int) -> None:
    variation.shift_(tensor, _SHIFT if tensor.element_size() > 2 else _SHIFT_IN_16_BITS)

"""Compares a tensor with the right answer, a part at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from kopt.judge.task.values import flat, spec_of
from kopt.records import Failure, Precision, Reason, TensorSpec
from kopt.records.task import WORST_ELEMENT_FACTOR

OWN_ERROR_FACTOR = 5
# A result that is off by this much at the reference's own precision holds not one digit of the true value.
NOISE = 0.1
_NOISE_FACTOR = 10
_STRAY_TIES = 4

MODULE_FLOORS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# An operator's original has rounding errors of its own, and no more exact form to tell them by.
OPERATOR_FLOORS = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LOOSENED_FLOORS: dict[Precision, float] = {"reference": 0.0, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}
_FLOAT8_FLOOR = 0.1
_CHUNK = {"cuda": 2**26, "cpu": 2**18}
_KEEP_FLOAT64_BELOW = 2**22


@dataclass(frozen=True)
class Floors:
    """The relative error that is allowed however exact the reference is."""

    by_dtype: dict[torch.dtype, float]
    least: float = 0.0

    def of(self, dtype: torch.dtype) -> float:
        return max(self.least, self.by_dtype.get(dtype.to_real(), _FLOAT8_FLOOR))


@dataclass(frozen=True)
class Expected:
    spec: TensorSpec
    answer: Tensor  # flat
    norm: float = 0.0
    floor: float = 0.0
    own_error: float = 0.0  # the reference's, like the next two
    own_worst: float = 0.0
    own_mismatches: int = 0
    exact: bool = False
    other: Tensor | None = None  # the answer on the other side of every near tie; each element may follow either
    undefined: Tensor | None = None  # the elements that have no right value

    @property
    def tolerance(self) -> float:
        return max(self.floor, OWN_ERROR_FACTOR * self.own_error)

    @property
    def worst_tolerance(self) -> float:
        return max(WORST_ELEMENT_FACTOR * self.tolerance, 2 * OWN_ERROR_FACTOR * self.own_worst)

    @property
    def typical(self) -> float:
        """The root mean square. An answer of all zeros has no scale, so errors from it count as they are."""
        return self.norm / math.sqrt(len(self.answer)) if self.norm else 1.0


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def answer_type(own: Tensor) -> torch.dtype:
    small = own.numel() < _KEEP_FLOAT64_BELOW or own.dtype.to_real() == torch.float64
    least = own.dtype if own.is_complex() else torch.float32
    return torch.promote_types(least, torch.float64 if small else torch.float32)


def parked(expected: Expected) -> Expected:
    """A large answer can wait on the host. Comparisons fetch it a part at a time."""
    if len(expected.answer) < _KEEP_FLOAT64_BELOW:
        return expected
    held = {name: getattr(expected, name) for name in ("answer", "other", "undefined")}
    return replace(expected, **{name: each.cpu() for name, each in held.items() if each is not None})


def expect_unchanged(label: str, tensor: Tensor) -> Expected:
    return Expected(spec_of(label, tensor), flat(tensor), exact=True)


def expect(label: str, own: Tensor, precise: Tensor, floors: Floors, least_typical: float = 0.0) -> Expected:
    """What a candidate must match, given the reference's result at its own precision and at the highest.

    Where a varied input makes the result all but vanish, errors are relative to `least_typical` instead.
    """
    spec, own, answer = spec_of(label, own), flat(own), flat(precise.detach()).to(own.device)
    if not is_inexact(own.dtype):
        return Expected(spec, answer, own_mismatches=int((own != answer).sum()), exact=True)
    answer = answer.to(kind := answer_type(own))
    squares = 0.0
    for ours, theirs in zip(own.split(_CHUNK[own.device.type]), answer.split(_CHUNK[own.device.type]), strict=True):
        # Where the reference overflows, or is undefined, its own result is the answer.
        ours = ours.to(kind)
        theirs.copy_(torch.where((ours - theirs).isfinite(), theirs, ours))
        squares += _norm(theirs.nan_to_num(0, 0, 0)) ** 2
    expected = Expected(
        spec, answer, max(math.sqrt(squares), least_typical * math.sqrt(len(answer))), floors.of(own.dtype)
    )
    tally = Tally.of(expected, own)
    return replace(expected, own_error=tally.error, own_worst=tally.worst)


def allowing(expected: Expected, values: Tensor, share: float) -> Expected:
    """As if the reference's own errors were at least that share of the errors of `values`."""
    if values.shape != expected.spec.shape:
        return expected
    tally = Tally.of(expected, values)
    return replace(
        expected,
        own_error=max(expected.own_error, share * tally.error),
        own_worst=max(expected.own_worst, share * tally.worst),
        own_mismatches=max(expected.own_mismatches, math.ceil(share * tally.mismatches)),
    )


def leaving_out(expected: Expected, undefined: Tensor) -> Expected:
    if expected.exact:
        return replace(expected, undefined=undefined)
    answer = expected.answer.masked_fill(undefined, 0)
    norm = _norm(answer.nan_to_num(0, 0, 0))
    own_error = expected.own_error * expected.norm / norm if norm else 0.0
    return replace(expected, answer=answer, norm=norm, own_error=own_error, undefined=undefined)


def allowing_ties(expected: Expected, own: Tensor, other: Tensor, ties: int) -> Expected:
    """A few elements may follow neither answer, as where one token meets ties in two layers."""
    if other.shape != own.shape:
        return expected
    apart = Tally.of(expected, other)
    expected = replace(expected, other=flat(other).to(expected.answer))
    if expected.exact:
        return expected
    nearer = Tally.of(expected, own)
    stray_error = apart.error * math.sqrt(min(1, _STRAY_TIES / ties)) / OWN_ERROR_FACTOR
    own_worst = max(nearer.worst, apart.worst / OWN_ERROR_FACTOR)
    return replace(expected, own_error=max(nearer.error, stray_error), own_worst=own_worst)


def allowing_other_noise(expected: Expected) -> Expected:
    """For a buffer that is truly zero, such as a mean of centred values: its noise depends on the order of sums."""
    return replace(expected, own_error=_NOISE_FACTOR * expected.own_error) if expected.own_error > NOISE else expected


def _norm(values: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values))
    if 1e-12 < norm < 1e15 or values.dtype.to_real() == torch.float64 or math.isnan(norm):
        return norm
    return float(torch.linalg.vector_norm(values.abs().double()))  # the squares left float32's range


class Tally:
    def __init__(self, expected: Expected) -> None:
        self.expected = expected
        self.worst = 0.0
        self.mismatches = 0  # of exact values, or of where NaN and infinity are
        self._squares = 0.0
        self._example = ""

    @classmethod
    def of(cls, expected: Expected, values: Tensor) -> Tally:
        tally = cls(expected)
        tally.add(0, flat(values))
        return tally

    @property
    def error(self) -> float:
        """The relative L2 error."""
        return math.sqrt(self._squares / max(len(self.expected.answer), 1)) / self.expected.typical

    def add(self, start: int, values: Tensor) -> None:
        answer = self.expected.answer
        device = values.device if answer.is_cpu else answer.device
        step = _CHUNK[device.type]
        for offset in range(0, len(values), step):
            got = values[offset : offset + step].to(device, answer.dtype)
            part = slice(start + offset, start + offset + len(got))
            wanted = answer[part].to(device)
            if self.expected.undefined is not None:
                got = torch.where(self.expected.undefined[part].to(device), wanted, got)
            if self.expected.other is not None:
                other = self.expected.other[part].to(device)
                is_nearer = got == other if self.expected.exact else (got - other).abs() < (got - wanted).abs()
                wanted = torch.where(is_nearer, other, wanted)
            if not self.expected.exact:
                self._add_inexact(start + offset, got, wanted)
            elif not torch.equal(got.view(torch.uint8), wanted.view(torch.uint8)):
                self._count(start + offset, got, wanted)

    def _count(self, start: int, got: Tensor, wanted: Tensor, among: Tensor | None = None) -> None:
        differs = (got != wanted) & ((got == got) | (wanted == wanted))
        if among is not None:
            differs &= among
        count = int(differs.sum())
        if count and not self.mismatches:
            self._example = self._describe(start, int(differs.byte().argmax()), got, wanted)
        self.mismatches += count

    def _add_inexact(self, start: int, got: Tensor, wanted: Tensor) -> None:
        difference = got - wanted
        norm = _norm(difference)
        if not math.isfinite(norm):
            special = ~difference.isfinite()
            self._count(start, got, wanted, special)
            difference = difference.masked_fill_(special, 0)
            norm = _norm(difference)
        self._squares += norm * norm
        relative = difference.abs().div_(wanted.abs().add_(self.expected.typical)).nan_to_num_(0)
        if (worst := float(relative.max())) > self.worst:
            self.worst = worst
            if not self.mismatches and worst > self.expected.floor:
                self._example = self._describe(start, int(relative.argmax()), got, wanted)

    def _describe(self, start: int, at: int, got: Tensor, wanted: Tensor) -> str:
        index = [int(i) for i in numpy.unravel_index(start + at, self.expected.spec.shape)]
        return f"at {index} it is {_shown(got[at])} where {_shown(wanted[at])} is expected"

    def failure(self) -> Failure | None:
        expected, label = self.expected, self.expected.spec.path
        share = f"{self.mismatches} of {len(expected.answer)} elements"
        if expected.exact:
            if self.mismatches <= OWN_ERROR_FACTOR * expected.own_mismatches:
                return None
            return Failure(Reason.WRONG_VALUES, f"{label} differs in {share}: {self._example}.")
        if self.mismatches:
            return Failure(
                Reason.NON_FINITE,
                f"{label} has NaN or infinity in other places than the reference, in {share}: {self._example}. "
                "New buffers start as NaN, so look for elements that are never written, and for overflow.",
            )
        if self.error > expected.tolerance:
            hint = ""
            if expected.tolerance < 1e-4 and self.error < 1e-2:
                hint = " That is the size of TF32 or half-precision rounding; the reference computes in full precision."
            return Failure(
                Reason.WRONG_VALUES,
                f"{label} has a relative error of {self.error:.2g}, and {expected.tolerance:.2g} is allowed: "
                f"{self._example}.{hint}",
            )
        if self.worst > expected.worst_tolerance:
            return Failure(
                Reason.WRONG_VALUES,
                f"{label} is right on the whole, but not in every element: {self._example}. Check edges and masks.",
            )
        return None


def _shown(element: Tensor) -> str:
    value = element.item()
    return f"{value:.8g}" if isinstance(value, float) else str(value)

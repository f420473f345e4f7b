"""Separates what attention does to its scores into a mask and the rest.

A mask is a value to add: 0 leaves a score alone, and anything down from `HIDING` hides its key. Whether it was written
as a sum, as `masked_fill` or as `where` then makes no difference.
"""

from __future__ import annotations

from collections.abc import Callable

from kopt.synth.codegen.opcodes import Op
from kopt.synth.elements.values import ZERO, Kind, Value, apply, walk, where

HIDING = -6e4  # fp16's least number is below it


def hides(item: Value) -> bool:
    return item.is_constant and item.detail <= HIDING


def split_mask(scores: Value, is_given_mask: Callable[[Value], bool]) -> tuple[Value, Value]:
    """The scores without their mask, and the mask. `is_given_mask` tells the loads that are likely to be one."""
    if hides(scores):
        return ZERO, scores
    if scores.op in (Op.ROUND_FP16, Op.ROUND_BF16):
        return split_mask(scores.args[0], is_given_mask)
    if scores.op is Op.MAX and hides(scores.args[1]):  # it only keeps a sum of masks finite
        plain, mask = split_mask(scores.args[0], is_given_mask)
        return (scores, ZERO) if mask is ZERO else (plain, apply(Op.MAX, mask, scores.args[1]))
    if scores.op is Op.ADD:
        (first, first_mask), (last, last_mask) = (split_mask(each, is_given_mask) for each in scores.args)
        return first + last, first_mask + last_mask
    if scores.op is Op.WHERE and not _reads_scores(condition := scores.args[0]):
        chosen, other = scores.args[1:]
        if hides(chosen) or hides(other):
            plain, mask = split_mask(other if hides(chosen) else chosen, is_given_mask)
            return plain, where(condition, chosen, mask) if hides(chosen) else where(condition, mask, other)
    parts = walk([scores])
    is_mask = any(map(hides, parts)) or (scores.op is Kind.LOAD and is_given_mask(scores))
    return (ZERO, scores) if is_mask and not _reads_scores(scores) else (scores, ZERO)


def is_hidden(mask: Value) -> Value:
    if mask.op is Op.WHERE and all(each.is_constant for each in mask.args[1:]):
        condition, chosen, other = mask.args
        if hides(chosen) != hides(other):
            return condition if hides(chosen) else ~condition
    return apply(Op.LE, mask, HIDING)


def _reads_scores(item: Value) -> bool:
    return any(each.op is Kind.GIVEN for each in walk([item]))

"""Cross entropy and attention a piece at a time. In float64, PyTorch holds several copies of all logits or scores."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Parameter, functional

PIECE_ELEMENTS = 2**25


@contextmanager
def in_pieces() -> Iterator[None]:
    """The functions are replaced, as a function mode would not reach what a checkpoint computes again."""
    cross_entropy = partial(_cross_entropy, functional.cross_entropy)
    attention = partial(_attention, functional.scaled_dot_product_attention)
    with mock.patch.multiple(functional, cross_entropy=cross_entropy, scaled_dot_product_attention=attention):
        yield


def _cross_entropy(
    whole: Callable[..., Tensor], input: Tensor, target: Tensor, weight: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    is_plain = not more and named.get("size_average") is None and named.get("reduce") is None
    is_plain &= _can_be_cut(input, target) and (weight is None or not weight.requires_grad)
    if not is_plain or input.dim() < 2 or input.numel() <= PIECE_ELEMENTS:
        return whole(input, target, weight, *more, **named)
    reduction = named.pop("reduction", "mean")
    count = min(len(input), -(-input.numel() // PIECE_ELEMENTS))
    losses: Tensor = _Pieces.apply(partial(whole, weight=weight, reduction="none", **named), (count,), input, target)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if target.is_floating_point():
        return losses.mean()
    counts = target != named.get("ignore_index", -100)
    return losses.sum() / (counts if weight is None else weight[target.long() * counts] * counts).sum()


def _attention(
    whole: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any,
    **named: Any,
) -> Tensor:  # fmt: skip
    tensors, masks = [query, key, value], [] if attn_mask is None else [attn_mask]
    has_heads = _can_be_cut(*tensors, *masks) and all(each.dim() == 4 for each in tensors)
    if not has_heads or (scores := query.shape[:-1].numel() * key.shape[-2]) <= PIECE_ELEMENTS:
        return whole(query, key, value, attn_mask, *more, **named)
    tensors += [mask[(None,) * (4 - mask.dim())] for mask in masks]
    counts, wanted = [], -(-scores // PIECE_ELEMENTS)
    for dim in (0, 1):  # the batch, and then whole groups of heads
        most = math.gcd(*(each.shape[dim] for each in tensors if each.shape[dim] > 1)) or 1
        counts.append(next((count for count in range(wanted, most) if most % count == 0), most))
        wanted = -(-wanted // counts[-1])

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        return whole(query, key, value, mask, *more, **named)

    result: Tensor = _Pieces.apply(attend, tuple(counts), *tensors)
    return result


def _can_be_cut(*tensors: Any) -> bool:
    are_plain = all(type(each) in (Tensor, Parameter) and not each.is_nested for each in tensors)
    return are_plain and not torch._C._are_functorch_transforms_active()


class _Pieces(torch.autograd.Function):
    """Cuts the first axes into so many parts, unless they are broadcast. The backward pass computes each again."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], counts: Sequence[int], *tensors: Tensor) -> Tensor:
        ctx.function, ctx.counts = function, counts
        ctx.save_for_backward(*tensors)
        pieces = [function(*given) for given in _cut(tensors, counts)]
        for dim, count in reversed(list(enumerate(counts))):
            pieces = [torch.cat(pieces[at : at + count], dim) for at in range(0, len(pieces), count)]
        return pieces[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        totals = [torch.zeros_like(each) for each in itertools.compress(tensors, needs)]
        for given, (own, *sums) in zip(_cut(tensors, ctx.counts), _cut([cotangent, *totals], ctx.counts), strict=True):
            given = [each.detach().requires_grad_(need) for each, need in zip(given, needs, strict=True)]
            with torch.enable_grad():
                gradients = torch.autograd.grad(ctx.function(*given), list(itertools.compress(given, needs)), own)
            for total, gradient in zip(sums, gradients, strict=True):
                total.add_(gradient)
        found = iter(totals)
        return None, None, *(next(found) if need else None for need in needs)


def _cut(tensors: Sequence[Tensor], counts: Sequence[int]) -> Iterator[list[Tensor]]:
    def piece(tensor: Tensor, numbers: tuple[int, ...]) -> Tensor:
        for dim, (number, count) in enumerate(zip(numbers, counts, strict=True)):
            start, stop = (tensor.shape[dim] * each // count for each in (number, number + 1))
            tensor = tensor.narrow(dim, start, stop - start) if tensor.shape[dim] > 1 else tensor
        return tensor

    for numbers in itertools.product(*map(range, counts)):
        yield [piece(each, numbers) for each in tensors]

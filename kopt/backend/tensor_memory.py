"""Tells in a few passes whether any of many tensors has other memory, another layout, type or class.

Torch keeps each answer in words of the tensor's C++ objects. Where those words lie is found by experiment, and then
tested with every kind of change, so a release that lays them out otherwise is only not read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kopt.backend.memory import CLASS_AT, WORD, Words, offset_of, word_at
from kopt.export.runtime.calls import _recogniser

_INLINE_AXES = 5  # the sizes and strides of more lie elsewhere


class _Offsets(NamedTuple):
    body: int  # in the Python object, of the pointer to its TensorImpl
    storage: int  # there, of the first field that counts, and of the last
    keys: int
    autograd: int  # of the pointer to what holds `requires_grad`
    requires_grad: int
    data: int  # in a StorageImpl


class TensorWords:
    """It refers to no tensor, and whoever asks must have kept them alive. Each pass shows that the next may read."""

    def __init__(self, tensors: Iterable[Tensor], offsets: _Offsets | None = None) -> None:
        at, tensors = offsets or _offsets(), list(tensors)
        bodies = [word_at(id(each) + at.body) for each in tensors]
        storages, autograd = ([word_at(body + field) for body in bodies] for field in (at.storage, at.autograd))
        self._passes = [
            Words(id(each) + field for each in tensors for field in (CLASS_AT, at.body)),
            Words(body + field for body in bodies for field in range(at.storage, at.keys + WORD, WORD)),
            Words(
                [
                    *(each + at.data for each in storages if each),
                    *(each + at.requires_grad for each in autograd if each),
                ]
            ),
        ]
        are_inline = all(each.layout == torch.strided and each.dim() <= _INLINE_AXES for each in tensors)
        self._layouts = None if are_inline else _recogniser(*tensors)
        with torch.inference_mode(False):
            self._witness = torch.empty(0, device="cpu")  # modes, such as that of inference, show on it
        self._modes = _recogniser(self._witness)

    def hold(self, read: Callable[[], Iterable[Tensor]]) -> bool:
        """`read` gives the tensors, for the rare ones that must be asked."""
        is_same = all(map(Words.hold, self._passes)) and self._modes(self._witness)
        return is_same and (self._layouts is None or self._layouts(*read()))


@functools.cache
@torch.inference_mode(False)
def _offsets() -> _Offsets:
    """It raises if this torch is not laid out so."""
    probe = _probe()
    body, storage = probe._cdata, probe.untyped_storage()._cdata
    first, last = offset_of(storage, body), offset_of(torch._C._dispatch_keys(probe).raw_repr(), body)
    autograd = _changed_word(body + first, last - first, probe.requires_grad_) + first
    flag = _changed_word(word_at(body + autograd), 24 * WORD, lambda: probe.requires_grad_(False))
    data = offset_of(probe.untyped_storage().data_ptr(), storage)
    found = _Offsets(offset_of(body, id(probe)), first, last, autograd, flag, data)
    for change in _CHANGES:
        probe = _probe().requires_grad_().requires_grad_(False)
        words = TensorWords([probe], found)
        is_quiet = probe.add_(1) is probe and words.hold(tuple)
        change(probe)
        if not is_quiet or words.hold(tuple):
            raise LookupError
    return found


def _probe() -> Tensor:
    return torch.zeros(3, 2, 2, 2, 2, dtype=torch.float32, device="cpu")[1:].detach()


def _changed_word(start: int, size: int, change: Callable[[], Any]) -> int:
    before = {at: word_at(start + at) for at in range(0, size, WORD)}
    change()
    return min(at for at, word in before.items() if word_at(start + at) != word)


_CHANGES: tuple[Callable[[Tensor], Any], ...] = (
    lambda tensor: tensor.requires_grad_(),
    lambda tensor: tensor.transpose_(3, 4),
    lambda tensor: tensor.as_strided_(tensor.shape, tensor.stride(), 0),
    lambda tensor: tensor.as_strided_((2, 2, 2, 2, 1), tensor.stride()),
    lambda tensor: tensor.untyped_storage().resize_(0),
    lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
    lambda tensor: setattr(tensor, "__class__", torch.nn.Parameter),
    lambda tensor: torch._C._set_neg(tensor, True),
    lambda tensor: torch.utils.swap_tensors(tensor, _probe()),
)


@functools.cache
def are_tensors_readable() -> bool:
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return bool(_offsets())
    except (LookupError, ValueError, AttributeError, RuntimeError):
        return False

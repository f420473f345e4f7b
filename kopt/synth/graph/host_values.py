"""Stand-ins for what a loop over experts reads back to the host, and of which a trace has no values."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kopt.synth.graph.effects import NotCapturable


class ListedIndices:
    """What `tolist` gives for a tensor of unknown length. It serves as an index, and as nothing else."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__getitem__", "__setitem__"):
            cls._refuse()
        return func(*pytree.tree_map_only(cls, lambda each: each.tensor, args))

    @staticmethod
    def _refuse(*_: Any) -> Any:
        raise NotCapturable("what forward does depends on a tensor's values")

    __len__ = __iter__ = __bool__ = __eq__ = __add__ = __getitem__ = _refuse
    __hash__ = object.__hash__


def scope_that_calls_int(error: BaseException) -> dict[str, Any] | None:
    """The globals of the model's function in which the trace stopped, if Python's `int` may have stopped it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [each for each in frames if each.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "kopt")]
    return own[-1].f_globals if own and "int" in own[-1].f_code.co_names and "int" not in own[-1].f_globals else None


def int_that_keeps(is_kept: Callable[[torch.SymInt], bool]) -> type:
    """Like `int`, which must return a real number, but it leaves those symbols as they are."""

    class Kind(type):
        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, int)

        def __call__(cls, item: Any = 0, *args: Any) -> Any:
            item = item.item() if torch.is_tensor(item) else item
            return item if isinstance(item, torch.SymInt) and is_kept(item) else int(item, *args)

    return Kind("int", (), {})

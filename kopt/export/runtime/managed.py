"""The weight cache and graph replay, for a module that is written as an ordinary class."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from kopt.export.runtime.replayed import replayed


class _Manager:
    def __init__(self, module: Any, forward: Callable, replays_in: str, written: Collection[str]) -> None:
        self.module, self.replays_in, self.written = module, replays_in, written
        self.forward = functools.partial(forward, module)
        self.places = [
            (table, key, f"{prefix}.{key}".lstrip(".") not in written)
            for prefix, part in module.named_modules()
            for table in (part._parameters, part._buffers)
            for key in table
            if table[key] is not None
        ]
        self.marks: list = []
        self.replayed: Any = None

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the module makes a manager of its own

    def current_marks(self) -> list:
        """A tensor that calls write has no count here, or every call would look like an update."""
        weights = [(table[key], is_counted) for table, key, is_counted in self.places]
        return [
            (each.data_ptr(), is_counted and (each.is_inference() or each._version)) for each, is_counted in weights
        ]

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        replays = self.replays_in == ("train" if self.module.training else "eval") and not torch.is_grad_enabled()
        if replays and self.replayed and not self.written:  # so the weights can be looked at while the device works
            result = self.replayed(*args, **kwargs)
            if self.current_marks() == self.marks:
                return result
        if not self.replayed or self.current_marks() != self.marks:
            self.refresh()
        return self.replayed(*args, **kwargs) if replays else self.forward(*args, **kwargs)

    def refresh(self) -> None:
        self.replayed = None
        with torch.inference_mode(False), torch.no_grad():
            getattr(self.module, "prepare_weights", lambda: None)()
        self.kept = [table[key].detach() for table, key, _ in self.places]  # graphs read this memory
        self.marks, self.replayed = self.current_marks(), replayed(self.forward, self.written)


def managed(replay: str = "", written: Collection[str] = ()) -> Callable[[Any], Any]:
    """Decorates a module's class. Its `prepare_weights()`, if any, runs before the first call and after each update.

    Calls in the mode that `replay` names, "train" or "eval", are replayed from CUDA graphs. `written` are the paths of
    the inputs and the module's tensors that a call changes in place.
    """

    def decorate(kind: Any) -> Any:
        own = kind.forward

        @functools.wraps(own)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            manager = self.__dict__.get("_kopt_manager")
            if manager is None or manager.module is not self:
                manager = self._kopt_manager = _Manager(self, own, replay, written)
            return manager.run(args, kwargs)

        kind.forward = forward
        return kind

    return decorate

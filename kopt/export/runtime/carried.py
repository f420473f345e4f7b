"""State that each call replaces, as `self.hidden = ...` does. A computation takes and returns it like any tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kopt.export.runtime.calls import _Call, _show_layout, _show_value


class Carried:
    """A computation's last outputs become the attributes in `rebinds`. Its last inputs are those in `reads`."""

    def __init__(self, rebinds: Sequence[str], reads: dict[str, tuple] | None = None) -> None:
        self.rebinds, self.reads = rebinds, reads or {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.rebinds)

    def around(self, bound: Callable, guard: Any, call: _Call, ranges: Any) -> Callable:
        layouts = [ranges.at(each, call.sizes) if ranges else each for each in self.reads.values()]
        expected = [(_show_layout(*layout), guard.device) for layout in layouts]
        read, set_to = ([guard.place_of(path) for path in paths] for paths in (self.reads, self.rebinds))

        def work(inputs: list, sizes: tuple, check: Callable) -> Sequence:
            states: list[Any] = [holder.get(key) if isinstance(holder, dict) else holder[key] for holder, key in read]
            for path, state, wanted in zip(self.reads, states, expected, strict=True):
                if (_show_value(state), getattr(state, "device", None)) != wanted or state.data_ptr() % 16:
                    raise guard.unsettled(f"its {path} is not {wanted[0]} on {wanted[1]}")
                if state.requires_grad:
                    guard.check_gradients([state])
            outputs = bound(inputs + states, sizes, check)
            for (holder, key), value in zip(set_to, outputs[-len(set_to) :], strict=True):
                holder[key] = value
            return outputs

        return work

"""Variants that run the original's own code in a faster way."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _checked, _show_value
from kopt.export.runtime.guard import _Changed
from kopt.export.runtime.module_guard import _may_go_ahead
from kopt.export.runtime.replay import Replay
from kopt.export.runtime.replayed import _FlatCall


class Baseline:
    """`wrap` takes the original's `forward`, and returns what to call."""

    def __init__(self, wrap: Callable[[Callable], Callable] = lambda forward: forward) -> None:
        self.wrap = wrap

    def wrapped(self, guard: Any) -> Callable:
        if self not in guard.attached:
            guard.attached[self] = self.wrap(guard.kind.forward.__get__(guard.module))
        return guard.attached[self]

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        function, ahead = self.wrapped(guard), _may_go_ahead(guard)
        return lambda tensors, args, kwargs: _checked(lambda: function(*args, **kwargs), guard.check, ahead)


class ReplayedBaseline(Baseline):
    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        if self not in guard.recordings:
            guard.recordings[self] = Replay(guard.device)
        replay, function, ahead = guard.recordings[self], self.wrapped(guard), _may_go_ahead(guard)
        places = [guard.place_of(path) for path in guard.verified.varying]
        if places:
            function = functools.partial(_with_state, function, places)
            kwargs = kwargs | {"_kopt_state": (state := [holder[key] for holder, key in places])}
            if not all(map(torch.is_tensor, state)):
                raise guard.unsettled("its calls change attributes that are no tensors, which a graph cannot repeat")
            layouts = [*map(_show_value, state)]
        flat = _FlatCall(function, args, kwargs, ())
        flat.written = {place for path, place in call.places.items() if path in guard.verified.writes}

        def work_with_state(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            state = [holder[key] for holder, key in places]
            if [*map(_show_value, state)] != layouts:
                raise _Changed
            result, state = flat.run(replay, tensors + state, args, kwargs | {"_kopt_state": state})
            for (holder, key), value in zip(places, state, strict=True):
                holder[key] = value
            return result

        work = work_with_state if places else functools.partial(flat.run, replay)
        return lambda tensors, args, kwargs: _checked(lambda: work(tensors, args, kwargs), guard.check, ahead)


def _with_state(function: Callable, places: list, *args: Any, _kopt_state: list, **kwargs: Any) -> tuple[Any, list]:
    """The attributes that a call replaces become arguments and results, as a graph needs them."""
    before = [holder[key] for holder, key in places]
    try:
        for (holder, key), value in zip(places, _kopt_state, strict=True):
            holder[key] = value
        return function(*args, **kwargs), [holder[key] for holder, key in places]
    finally:
        for (holder, key), value in zip(places, before, strict=True):
            holder[key] = value

"""Runs a whole graph after only those of Dynamo's guards whose answer may have changed.

A deep model has thousands of guards, and the device would wait for them all. Three ways lead to a graph:

- The model is as it was, so only the guards of the arguments run.
- The arguments too are as in the last call, but for their tensors' values, as in decoding with a static cache. Kernels
  are then launched at once, and Dynamo's code around them runs while the device works.
- Anything else goes through all the guards.

As by default in torch, an argument is not checked for being one of the model's own tensors.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kopt.backend.memory import is_readable
from kopt.backend.watch import Unwatchable, Watch, is_about_arguments, layouts_of, only_layout_counts, parsed

MISSED = object()
DETOUR = "kopt_detour"  # where a backend leaves one, in its graph's `meta`

# Credit counts calls. It bounds what is spent on watching a model or a cache that changes all the time.
_MOST_CREDIT, _WATCH_COST, _RENEWAL_COST, _REPEAT_COST, _REPEAT_GAIN = 1024, 256, 4, 32, 4
_PLAIN = (type(None), bool, int, float, str)


class Detour(threading.local):
    """A graph's first call, if that runs kernels. While `instead` is set, the graph calls it in place of `serve`."""

    instead: Callable | None = None

    def __init__(self, serve: Callable[[Sequence[Tensor], tuple], Any]) -> None:
        self.serve = serve


class Shortcut:
    """One entry of Dynamo's cache, for a function of `forward`, `module`, `args` and `kwargs`."""

    def __init__(self, guards: Any, function: types.FunctionType, detour: Detour | None) -> None:
        self._guards, self._function, self._detour = guards, function, detour
        self._of_arguments = guards.root.clone_manager(
            lambda manager: manager is guards.root or is_about_arguments(manager.get_source())
        )
        self._of_torch = guards.root.get_leaf_guards()  # its modes and global hooks
        self._is_possible, self._credit = is_readable(), _MOST_CREDIT
        self._model: tuple[Any, Any, Watch] | None = None
        self._repeat: _Repeat | None = None
        self._last_outline: Any = None

    def __call__(self, scope: dict[str, Any]) -> Any:
        """The function's result for these arguments, or else `MISSED`."""
        if not self._is_possible or self._guards.cache_entry is None:  # Dynamo has dropped it
            return MISSED
        forward, module, args, kwargs = scope.values()
        model, repeat = self._model, self._repeat
        is_known = model is not None and model[0] is forward and model[1] is module
        if repeat and is_known and (given := repeat.tensors(args, kwargs)) is not None:
            weights = model[2].tensors()  # type: ignore[index]
            if weights is not None and all(guard(scope) for guard in self._of_torch):
                outputs = self._detour.serve(repeat.inputs_of(weights + given), repeat.symbols)  # type: ignore[union-attr]
                self._credit = min(self._credit + _REPEAT_GAIN, _MOST_CREDIT)
                return self._run_with(lambda *_: outputs, scope)
        if not self._of_arguments.check(scope):
            return MISSED
        self._repeat, self._credit = None, min(self._credit + 1, _MOST_CREDIT)
        weights = model[2].tensors() if model and is_known else None
        if weights is None:
            if self._credit <= 0 or not self._guards.root.check(scope):
                return MISSED
            self._watch(scope, model[2] if model and is_known else None)
        elif self._detour and self._credit > _MOST_CREDIT // 2:
            outline = [
                *kwargs,
                *(each.shape if isinstance(each, Tensor) else id(each) for each in _values(args, kwargs)),
            ]
            if outline == self._last_outline:
                return self._run_and_learn(scope, weights)
            self._last_outline = outline
        return self._function(forward, module, args, kwargs)

    def release(self) -> None:
        """Lets go of the modules that it has seen."""
        self._model = self._repeat = None

    def _watch(self, scope: dict[str, Any], old: Watch | None) -> None:
        self._credit -= _RENEWAL_COST
        if old and old.renew():
            return
        self._credit -= _WATCH_COST
        values = {"L['forward']": scope["forward"], "L['module']": scope["module"], "G": self._function.__globals__}
        managers = [
            each for each in self._guards.root.get_child_managers() if not is_about_arguments(each.get_source())
        ]
        try:
            self._model = (
                scope["forward"],
                scope["module"],
                Watch((each, values[each.get_source()]) for each in managers),
            )
        except (Unwatchable, LookupError, AttributeError):
            self._model, self._is_possible = None, False

    def _run_and_learn(self, scope: dict[str, Any], weights: list[Tensor]) -> Any:
        assert self._detour is not None
        serve, self._credit = self._detour.serve, self._credit - _REPEAT_COST
        try:
            repeat = _Repeat(self._guards.root, scope["args"], scope["kwargs"], self._on_end())
        except (
            Unwatchable,
            LookupError,
            AttributeError,
            TypeError,
        ):  # the last, if an argument takes no weak reference
            return self._function(*scope.values())

        def learning(tensors: Sequence[Tensor], symbols: tuple) -> Any:
            given = repeat.tensors(scope["args"], scope["kwargs"]) or ()
            places = {id(tensor): place for place, tensor in enumerate([*weights, *given])}
            with contextlib.suppress(KeyError):  # Dynamo's code has made an input, as it does of a NumPy array
                chosen = [places[id(tensor)] for tensor in tensors]
                repeat.inputs_of = operator.itemgetter(*chosen) if len(chosen) > 1 else lambda each: [each[chosen[0]]]
                repeat.symbols, self._repeat = symbols, repeat
            return serve(tensors, symbols)

        return self._run_with(learning, scope)

    def _on_end(self) -> Callable[[Any], None]:
        """A cache that its user has dropped must be freed."""
        own = weakref.ref(self)
        return lambda _: setattr(shortcut, "_repeat", None) if (shortcut := own()) else None

    def _run_with(self, instead: Callable, scope: dict[str, Any]) -> Any:
        assert self._detour is not None
        self._detour.instead = instead
        try:
            return self._function(*scope.values())
        finally:
            self._detour.instead = None


def _values(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *kwargs.values()]


class _Repeat:
    """Recognises a call on the same constants and objects, and on tensors of the same layouts."""

    inputs_of: Callable[[list[Tensor]], Sequence[Tensor]]  # the kernels', among the model's tensors and the call's
    symbols: tuple

    def __init__(self, root: Any, args: tuple, kwargs: dict[str, Any], on_end: Callable[[Any], None]) -> None:
        given, self._names = _values(args, kwargs), [len(args), *kwargs]
        self._fresh = [place for place, each in enumerate(given) if isinstance(each, Tensor)]
        self._constants = [(place, type(each), each) for place, each in enumerate(given) if type(each) in _PLAIN]
        others = [at for at, each in enumerate(given) if not isinstance(each, Tensor) and type(each) not in _PLAIN]
        self._objects = [(place, weakref.ref(given[place], on_end)) for place in others]
        roots = []
        holders: dict[str, Any] = {"L['args']": args, "L['kwargs']": kwargs}
        for holder in root.get_child_managers():
            if (values := holders.get(holder.get_source())) is not None:
                roots += [(manager, values[key]) for key, manager in _items(holder, values)]
        if not all(only_layout_counts(manager) for manager, value in roots if isinstance(value, Tensor)):
            raise Unwatchable
        self._watch = Watch(each for each in roots if not isinstance(each[1], Tensor))
        fresh = [given[place] for place in self._fresh]
        self._layouts, self._held = layouts_of(fresh), {*map(id, self._watch.tensors() or ())}
        if self.tensors(args, kwargs) is None:
            raise Unwatchable

    def tensors(self, args: tuple, kwargs: dict[str, Any]) -> list[Tensor] | None:
        """All of the call's, in a fixed order. None for another kind of call."""
        given = _values(args, kwargs)
        if [len(args), *kwargs] != self._names or any(given[at] is not known() for at, known in self._objects):
            return None
        if any(type(given[at]) is not kind or repr(given[at]) != repr(value) for at, kind, value in self._constants):
            return None
        fresh = [given[place] for place in self._fresh]
        if not self._held.isdisjoint(map(id, fresh)) or not self._layouts(*fresh):
            return None
        held = self._watch.tensors()
        return None if held is None else held + fresh


def _items(holder: Any, values: Any) -> list[tuple[Any, Any]]:
    """The managers of the arguments, by position or by name."""
    pairs = zip(holder.get_accessors(), holder.get_child_managers(), strict=True)
    found = [(parsed(accessor.repr())[1], manager) for accessor, manager in pairs]
    ordered = holder.get_key_value_managers() if hasattr(holder, "get_key_value_managers") else {}
    return found + [([*values][index], manager) for index, (_, manager) in ordered.items() if manager]

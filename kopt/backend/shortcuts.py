"""Runs a whole graph after only those of Dynamo's guards whose answer may have changed.

A deep model has thousands of guards, and the device would wait for them all. Three ways lead to a graph:

- The model is as it was, so only the guards of the arguments run.
- The arguments too are as in the last call, but for their tensors' values, as in decoding with a static cache. Kernels
  are then launched at once. The slower checks, and Dynamo's code around the kernels, run while the device works.
- Anything else goes through all the guards.

As by default in torch, an argument is not checked for being one of the model's own tensors.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from kopt.backend.guard_tree import GuardTree, Unwatchable, is_about_arguments
from kopt.backend.memory import is_readable
from kopt.backend.server import Rerun, Stamp, picker
from kopt.backend.tensor_memory import are_tensors_readable
from kopt.backend.watch import Watch
from kopt.export.runtime.calls import _recogniser

MISSED = object()
DETOUR = "kopt_detour"  # where a backend finds one, in its graph's `meta`

# Credit counts calls. It bounds what is spent on watching a model or a cache that changes all the time.
_MOST_CREDIT, _WATCH_COST, _RENEWAL_COST, _REPEAT_COST, _REPEAT_GAIN = 1024, 256, 4, 32, 4
_PLAIN = (type(None), bool, int, float, str)


class Repeater(NamedTuple):
    inputs: Sequence[Tensor]  # of the call that it was made in, without the weights
    rerun: Rerun
    finish: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # makes the graph's outputs of what `rerun` gives


# Gives a call's outputs. It takes what serves the call as usual, and what makes a repeater of it under a stamp.
Instead = Callable[[Callable[[], Sequence[Tensor]], Callable[[Stamp], Repeater | None]], Sequence[Tensor]]


class Detour(threading.local):
    """What a shortcut tells a graph's first call, if that runs kernels: the model's stamp, and whom to ask."""

    call: tuple[Stamp, Instead | None] = None, None


def is_of_the_model(node: fx.Node) -> bool:
    """Dynamo names a graph's inputs after where it reads them."""
    return node.op == "placeholder" and str(node.target).lower().startswith(("l_module_", "l_forward_"))


class Shortcut:
    """One entry of Dynamo's cache, for a function of `forward`, `module`, `args` and `kwargs`."""

    def __init__(self, guards: Any, function: types.FunctionType, detour: Detour) -> None:
        self._guards, self._function, self._detour = guards, function, detour
        self._of_arguments = guards.root.clone_manager(
            lambda manager: manager is guards.root or is_about_arguments(manager.get_source())
        )
        self._trees = {
            source: GuardTree(each)
            for each in guards.root.get_child_managers()
            if (source := each.get_source()) in ("L['args']", "L['kwargs']")
        }
        self._of_torch = guards.root.get_leaf_guards()  # its modes and global hooks
        self._is_possible, self._credit = is_readable() and are_tensors_readable(), _MOST_CREDIT
        self._model: tuple[Any, Any, Watch] | None = None
        self._repeat: _Repeat | None = None
        self._last_outline: Any = None

    def __call__(self, scope: dict[str, Any]) -> Any:
        """The function's result for these arguments, or else `MISSED`."""
        if not self._is_possible or self._guards.cache_entry is None:  # Dynamo has dropped it
            return MISSED
        forward, module, args, kwargs = scope.values()
        model, repeat = self._model, self._repeat
        watch = model[2] if model is not None and model[0] is forward and model[1] is module else None
        if repeat and watch and repeat.stamp is watch.stamp and (call := repeat.tensors(args, kwargs)):
            is_same = watch.words_hold() and all(map(operator.call, self._of_torch, itertools.repeat(scope)))
            if is_same and (outputs := repeat.rerun(*call, watch.readings_hold)) is not None:
                self._credit = min(self._credit + _REPEAT_GAIN, _MOST_CREDIT)
                return self._run_with(None, lambda *_: repeat.finish(outputs), scope)
        if not self._of_arguments.check(scope):
            return MISSED
        self._repeat, self._credit = None, min(self._credit + 1, _MOST_CREDIT)
        stamp = watch.stamp if watch else None
        if not (watch and watch.holds()):
            if self._credit <= 0 or not self._guards.root.check(scope):
                return MISSED
            self._watch(scope, watch)
        else:
            outline = [
                *kwargs,
                *[each.shape if isinstance(each, Tensor) else id(each) for each in _values(args, kwargs)],
            ]
            is_worth_learning = outline == self._last_outline and self._credit > _MOST_CREDIT // 2
            self._last_outline = outline
            return self._run_with(stamp, self._learner(scope, stamp) if is_worth_learning else None, scope)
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
                Watch((GuardTree(each), values[each.get_source()]) for each in managers),
            )
        except (Unwatchable, LookupError, AttributeError):
            self._model, self._is_possible = None, False

    def _learner(self, scope: dict[str, Any], stamp: Stamp) -> Instead:
        def serve_and_learn(serve: Callable, repeater_of: Callable[[Stamp], Repeater | None]) -> Any:
            outputs = serve()  # first, so that the device works meanwhile
            self._credit -= _REPEAT_COST
            try:
                repeat = _Repeat(self._trees, scope["args"], scope["kwargs"], self._on_end())
            except (Unwatchable, LookupError, AttributeError, TypeError):  # the last, if one takes no weak reference
                return outputs
            call = repeat.tensors(scope["args"], scope["kwargs"])
            if call and (repeater := repeater_of(stamp)):
                places = {id(tensor): place for place, tensor in enumerate(call[0])}
                with contextlib.suppress(KeyError):  # Dynamo's code has made an input, as it does of a NumPy array
                    repeat.inputs_of = picker([places[id(tensor)] for tensor in repeater.inputs])
                    repeat.stamp, repeat.rerun, repeat.finish = stamp, repeater.rerun, repeater.finish
                    self._repeat = repeat
            return outputs

        return serve_and_learn

    def _on_end(self) -> Callable[[Any], None]:
        """A cache that its user has dropped must be freed."""
        own = weakref.ref(self)
        return lambda _: setattr(shortcut, "_repeat", None) if (shortcut := own()) else None

    def _run_with(self, stamp: Stamp, instead: Instead | None, scope: dict[str, Any]) -> Any:
        self._detour.call = stamp, instead
        try:
            return self._function(*scope.values())
        finally:
            self._detour.call = None, None


def _values(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *kwargs.values()]


class _Repeat:
    """Recognises a call on the same constants and objects, and on tensors of the same layouts."""

    stamp: Stamp
    rerun: Rerun
    finish: Callable[[Sequence[Tensor]], Sequence[Tensor]]

    def __init__(self, trees: dict[str, GuardTree], args: tuple, kwargs: dict[str, Any], on_end: Callable) -> None:
        given, self._names = _values(args, kwargs), [len(args), *kwargs]
        self.inputs_of: Callable[[list[Tensor]], Sequence[Tensor]] = list  # picks the kernels' from the call's
        self._fresh_of = picker([place for place, each in enumerate(given) if isinstance(each, Tensor)])
        self._constants_of = picker([place for place, each in enumerate(given) if type(each) in _PLAIN])
        self._constants = self._constants_of(given)
        others = [at for at, each in enumerate(given) if not isinstance(each, Tensor) and type(each) not in _PLAIN]
        self._objects = [(place, weakref.ref(given[place], on_end)) for place in others]
        holders: dict[str, Any] = {"L['args']": args, "L['kwargs']": kwargs}
        roots = [root for source, tree in trees.items() for root in tree.of_items(holders[source])]
        if not all(tree.only_layout_counts for tree, value in roots if isinstance(value, Tensor)):
            raise Unwatchable
        self._watch = Watch(each for each in roots if not isinstance(each[1], Tensor))
        self._layouts = _recogniser(*self._fresh_of(given))

    def tensors(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Sequence[Tensor], tuple] | None:
        """The inputs, and the addresses of the arguments that are tensors. None for another kind of call."""
        given = [*args, *kwargs.values()]
        if [len(args), *kwargs] != self._names:
            return None
        for place, known in self._objects:
            if given[place] is not known():
                return None
        constants, fresh, watch = self._constants_of(given), self._fresh_of(given), self._watch
        if not (all(map(operator.is_, constants, self._constants)) or all(map(_is_equal, constants, self._constants))):
            return None
        if not (watch.stamp.isdisjoint(map(id, fresh)) and self._layouts(*fresh) and watch.holds()):
            return None
        return self.inputs_of([*watch.tensors(), *fresh]), (*map(Tensor.data_ptr, fresh),)


def _is_equal(found: Any, known: Any) -> bool:
    return type(found) is type(known) and repr(found) == repr(known)

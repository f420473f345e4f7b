"""A seed: a function of weights and inputs, and what binds it to the weights of a module."""

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _checked, _show_layout, _show_value, _strides_of, _Unverified
from kopt.export.runtime.support import _strided


@dataclasses.dataclass(eq=False)
class Computation:
    """`compute(device, weights, prepared, *tensors, *sizes)` returns a tuple.

    `weights` is a dict by path, and `prepared` is `prepare(device, weights)`. The tensors are those of `inputs`, less
    the repeats in `same`. If `compute` takes `before_writing`, it calls that once, and changes nothing until then.
    """

    compute: Callable
    prepare: Callable | None = None
    _: dataclasses.KW_ONLY
    device: str
    inputs: dict[str, Any]  # as in `Verified`, like the next three
    ranges: Any = None
    writes: Any = ()
    modes: Any = None
    same: Any = ()  # inputs that are the very tensor that another one is
    requires: Any = None  # a further condition on the sizes
    weights: dict[str, tuple] = dataclasses.field(default_factory=dict)  # their layouts, by dotted path
    on_host: Any = ()  # the weights that are on the CPU, whatever the device
    result: Any = None  # a function of the outputs, `args` and `kwargs`; without one, the first output
    # Parts of the runtime that the seed names, so that a file holds only those that it uses.
    carried: Any = ()
    cache: Any = None
    replay: Any = None
    launch: Any = None

    @property
    def tensor_paths(self) -> list[str]:
        layouts = {path: each for path, each in self.inputs.items() if isinstance(each, tuple) and each[0] is not int}
        return [path for path in layouts if path not in self.same]

    def bind(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any = False) -> "_Bound":
        """`weights` are in the order of its table. `frozen` promises that none changes but by a counted update."""
        return _Bound(self, dict(zip(self.weights, weights, strict=True)), device, frozen)

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable | None:
        try:
            call = type(call)(guard.signature, self.inputs, self.ranges, args, kwargs)
        except _Unverified:
            return None
        sizes, places = tuple(call.sizes.values()), [call.places[path] for path in self.tensor_paths]
        if (self.requires and not self.requires(*sizes)) or (self.modes and guard.mode not in self.modes):
            return None
        call.leaves.clear()
        if self not in guard.recordings:
            weights, old = [self.weight_of(guard, path) for path in self.weights], guard.attached.pop(self, None)
            is_kept = old and old.frozen == guard.frozen and old.holds(weights)
            guard.attached[self] = guard.recordings[self] = (
                old if is_kept else self.bind(weights, guard.device, guard.frozen)
            )
        work, check, result = guard.recordings[self], guard.check, self.result
        work = self.carried.around(work, guard, call, self.ranges) if self.carried else work
        in_order = places == [*range(len(call.places))]

        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            outputs = work(tensors if in_order else [*map(tensors.__getitem__, places)], sizes, check)
            return result(outputs, *call.as_verified(args, kwargs)) if result else outputs[0]

        return run

    def weight_of(self, guard: Any, path: str) -> torch.Tensor:
        holder, key = guard.place_of(path)
        weight, (dtype, shape, *_) = holder[key], self.weights[path]
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) or (weight.dtype, weight.shape) != (dtype, shape):
            raise guard.unsettled(f"its {path} is not {dtype}{list(shape)}")
        if weight.device != (device := torch.device("cpu") if path in self.on_host else guard.device):
            if any(weight is each for each in (*guard.module.parameters(), *guard.module.buffers())):
                raise _Unverified("device", f"its weights are on {weight.device}; move them to {device}")
            weight = holder[key] = weight.to(device)  # `Module.to` leaves plain attributes behind
        return weight


class _Bound:
    """A computation on given weights. It follows their values, and `holds` says whether they are still those."""

    def __init__(self, computation: Computation, weights: dict[str, Any], device: torch.device, frozen: Any) -> None:
        self.computation, self.device, self.frozen, writes = computation, device, frozen, computation.writes
        self.given, self.memory = weights, self.memory_of(weights.values())
        self.weights, self.odd = {}, {}  # the latter are laid out otherwise than the kernels need
        for path, layout in computation.weights.items():
            weight = self.weights[path] = weights[path].detach()
            if _show_value(weight) == _show_layout(*layout) and not (weight.is_cuda and weight.data_ptr() % 16):
                self.weights[path] = _strided(weight, _strides_of(layout))
            elif path in writes:
                raise _Unverified("state", f"its {path} is not laid out as it was verified; make it a clone")
            else:
                self.odd[path] = _strides_of(layout)
        paths = [*computation.tensor_paths, *getattr(computation.carried, "reads", ())]
        self.written = {place for place, path in enumerate(paths) if path in writes}
        self.written_weights = [weight for path, weight in self.weights.items() if path in writes]
        is_queued = device.type == "cuda" or bool(computation.replay)  # so the host is free while the work runs
        self.ahead = is_queued and not writes
        self.pauses = is_queued and "before_writing" in inspect.signature(computation.compute).parameters
        self.replay = computation.replay and computation.replay(device)
        self.values: Any = not (computation.prepare or self.odd) and (self.weights, {})
        self.cache = computation.cache and computation.cache(self.prepare, self.weights, device, frozen, self.replay)
        self.tapes = computation.launch and computation.launch(computation.compute.__globals__)
        self.shortcuts: dict[tuple, Callable] = {}  # the tapes that are all that a call needs, by its sizes

    def memory_of(self, weights: Iterable[torch.Tensor]) -> list[tuple]:
        return [(id(weight), weight.data_ptr(), weight.stride(), weight.shape, weight.dtype) for weight in weights]

    def holds(self, weights: Iterable[torch.Tensor]) -> bool:
        return self.memory_of(weights) == self.memory

    def prepare(self, weights: Any) -> tuple[dict[str, Any], Any]:
        copies = {path: _strided(weights[path].clone(), stride) for path, stride in self.odd.items()}
        prepare = self.computation.prepare
        return self.weights | copies, prepare(self.device, collections.ChainMap(copies, weights)) if prepare else {}

    def __call__(self, inputs: Sequence, sizes: tuple = (), check: Callable[[], None] = lambda: None) -> Sequence:
        """`check` may raise to call the work off. It runs while the device works, where that changes nothing."""
        if (tape := self.shortcuts.get(sizes)) and not self.tapes.is_watched():
            try:
                return tape(*inputs)
            finally:
                check()
        if self.values or not self.cache:
            return self.launch(inputs, sizes, self.values or self.prepare(self.weights), check)
        return self.cache.run(functools.partial(self.launch, inputs, sizes), check, self.ahead or self.pauses)

    def compute(self, values: Any, sizes: tuple, /, *tensors: torch.Tensor, **pause: Callable) -> Sequence:
        return self.computation.compute(self.device, *values, *tensors, *sizes, **pause)

    def launch(self, inputs: Sequence, sizes: tuple, values: Any, check: Callable[[], None]) -> Sequence:
        if self.replay:
            work = functools.partial(self.compute, values, sizes)
            work = functools.partial(self.replay.run, sizes, work, inputs, self.written)
        elif self.tapes and (tape := self.tapes.find(sizes, values, inputs, self)):
            work = functools.partial(tape, *inputs)
            if values is self.values and self.ahead and not self.pauses:
                self.shortcuts[sizes] = tape
        else:
            work = functools.partial(self.compute, values, sizes, *inputs)
        outputs = work(before_writing=check) if self.pauses else _checked(work, check, self.ahead)
        if self.computation.writes:  # autograd and other caches learn of the kernels' updates
            changed = [*self.written_weights, *map(inputs.__getitem__, self.written)]
            torch._C._increment_version([*itertools.filterfalse(torch.Tensor.is_inference, changed)])
        return outputs

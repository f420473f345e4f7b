"""A seed: a function of weights and inputs, and what binds it to the weights of a module."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _checked, _show_layout, _show_value, _strides_of, _Unverified
from kopt.export.runtime.guard import Verified
from kopt.export.runtime.support import _strided


@dataclasses.dataclass(eq=False)
class Computation:
    """`compute(device, weights, prepared, *tensors, *sizes)` returns a tuple of tensors.

    `weights` is a dict by path, and `prepared` is `prepare(device, weights)`. The tensors are those of `inputs`, less
    the repeats in `same`, and then those of `carries`. If it takes `before_writing`, it calls that once, and changes
    nothing until then.
    """

    compute: Callable
    prepare: Callable | None = None
    _: dataclasses.KW_ONLY
    device: str
    inputs: dict[str, Any]  # as in `Verified`, like the next four
    ranges: Any = None
    same: dict[str, str] = dataclasses.field(default_factory=dict)
    writes: Any = ()
    modes: dict[str, tuple[str, ...]] | None = None
    requires: Callable[..., bool] | None = None  # a further condition on the sizes
    weights: dict[str, tuple] = dataclasses.field(default_factory=dict)  # their layouts, by dotted path
    on_host: tuple[str, ...] = ()  # the weights that are on the CPU, whatever the device
    carries: dict[str, tuple] = dataclasses.field(default_factory=dict)  # tensors that calls both read and replace
    rebinds: tuple[str, ...] = ()  # the attributes that its last outputs become
    result: Callable | None = None  # of the other outputs, `args` and `kwargs`; by default the first output
    # These are named by the seed, so that a file holds only those that it uses.
    cache: Any = None  # WeightCache
    replay: Any = None  # Replay
    launch: Any = None  # launch_directly

    @property
    def covers(self) -> Verified:
        return Verified(self.device, self.inputs, "", self.ranges, self.same, self.writes, modes=self.modes)

    @property
    def carried(self) -> tuple[str, ...]:
        return self.rebinds

    @property
    def tensor_paths(self) -> list[str]:
        """Of the inputs that `compute` takes."""
        layouts = {path: each for path, each in self.inputs.items() if isinstance(each, tuple) and each[0] is not int}
        return [path for path in layouts if path not in self.same]

    def bind(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any = False) -> "_Bound":
        """`weights` are in the order of its table. `frozen` promises that none changes but by a counted update."""
        return _Bound(self, dict(zip(self.weights, weights, strict=True)), device, frozen)

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable | None:
        try:
            call = _Call(guard.signature, self.inputs, self.ranges, args, kwargs)
        except _Unverified:
            return None
        sizes, places = tuple(call.sizes.values()), [call.places[path] for path in self.tensor_paths]
        if (self.requires and not self.requires(*sizes)) or (self.modes and guard.mode not in self.modes):
            return None
        call.leaves.clear()
        bound, check, result = self.bound_to(guard), guard.check, self.result
        if not result and not self.rebinds and places == list(range(len(call.places))):
            return lambda tensors, args, kwargs: bound(tensors, sizes, check)[0]
        layouts = [self.ranges.at(each, call.sizes) if self.ranges else each for each in self.carries.values()]
        read, set_to = ([guard.place_of(path) for path in paths] for paths in (self.carries, self.rebinds))
        expected = [(_show_layout(*layout), guard.device) for layout in layouts]

        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            inputs = [tensors[place] for place in places]
            for (holder, key), wanted in zip(read, expected, strict=True):
                state: Any = holder.get(key) if isinstance(holder, dict) else holder[key]
                inputs.append(state)
                if (_show_value(state), getattr(state, "device", None)) != wanted or state.data_ptr() % 16:
                    raise guard.unsettled(f"its {key} is not {wanted[0]} on {wanted[1]}")
                if state.requires_grad:
                    guard.check_gradients([state])
            outputs = bound(inputs, sizes, check)
            for (holder, key), value in zip(set_to, outputs[len(outputs) - len(set_to) :], strict=True):
                holder[key] = value
            return result(outputs, *call.as_verified(args, kwargs)) if result else outputs[0]

        return run

    def bound_to(self, guard: Any) -> "_Bound":
        if self not in guard.recordings:
            weights = [self.weight_of(guard, path) for path in self.weights]
            bound = guard.attached.get(self)
            if bound is None or bound.frozen != guard.frozen or not bound.holds(weights):
                guard.attached.pop(self, None)
                bound = guard.attached[self] = self.bind(weights, guard.device, guard.frozen)
            guard.recordings[self] = bound
        return guard.recordings[self]

    def weight_of(self, guard: Any, path: str) -> torch.Tensor:
        holder, key = guard.place_of(path)
        weight, (dtype, shape, *_) = holder[key], self.weights[path]
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) or (weight.dtype, weight.shape) != (dtype, shape):
            raise guard.unsettled(f"its {path} is not {str(dtype).removeprefix('torch.')}{list(shape)}")
        if weight.device != (device := torch.device("cpu") if path in self.on_host else guard.device):
            if any(weight is each for each in (*guard.module.parameters(), *guard.module.buffers())):
                raise _Unverified("device", f"its weights are on {weight.device}; move them to {device}")
            weight = holder[key] = weight.to(device)  # `Module.to` leaves plain attributes behind
        return weight


class _Stale(Exception):
    """A weight has changed since values were prepared from it."""


def _memory_of(weights: Iterable[torch.Tensor]) -> list[tuple]:
    return [(id(weight), weight.data_ptr(), weight.stride(), weight.shape, weight.dtype) for weight in weights]


class _Bound:
    """A computation on given weights. It follows their values, and `holds` says whether they are still those."""

    def __init__(self, computation: Computation, weights: dict[str, Any], device: torch.device, frozen: Any) -> None:
        self.computation, self.device, self.frozen = computation, device, frozen
        self.given, self.memory = weights, _memory_of(weights.values())
        self.weights, self.odd = {}, {}  # the latter are laid out otherwise than the kernels need
        for path, layout in computation.weights.items():
            weight, stride = weights[path].detach(), _strides_of(layout)
            if _show_value(weight) == _show_layout(*layout) and not (weight.is_cuda and weight.data_ptr() % 16):
                weight = _strided(weight, stride)
            elif path in computation.writes:
                raise _Unverified("state", f"its {path} is not laid out as it was verified; make it a clone")
            else:
                self.odd[path] = stride
            self.weights[path] = weight
        paths = [*computation.tensor_paths, *computation.carries]
        self.written = {place for place, path in enumerate(paths) if path in computation.writes}
        self.written_state = [self.weights[path] for path in computation.writes if path in self.weights]
        is_queued = device.type == "cuda" or bool(computation.replay)  # so the host is free while the work runs
        self.ahead = is_queued and not computation.writes
        self.pauses = is_queued and "before_writing" in inspect.signature(computation.compute).parameters
        self.cache: Any = None
        self.values: Any = None if computation.prepare or self.odd else (self.weights, {})
        self.was_stale = False
        self.replay = computation.replay and computation.replay(device)
        if computation.launch:
            computation.launch(computation.compute.__globals__)

    def holds(self, weights: Iterable[torch.Tensor]) -> bool:
        return _memory_of(weights) == self.memory

    def prepare(self, weights: Any) -> tuple[dict[str, Any], Any]:
        """All that `compute` needs of the weights."""
        copies = {path: _strided(weights[path].clone(), stride) for path, stride in self.odd.items()}
        prepare = self.computation.prepare
        return self.weights | copies, prepare(self.device, collections.ChainMap(copies, weights)) if prepare else {}

    def __call__(self, inputs: Sequence, sizes: tuple = (), check: Callable[[], None] = lambda: None) -> Sequence:
        """`check` may raise to call the work off. It runs while the device works, where that changes nothing."""
        if self.values:
            return self.launch(self.values, inputs, sizes, check)
        on_gpu = self.device.type == "cuda"
        captured = (
            on_gpu
            and torch._C._cuda_getCurrentRawStream(self.device.index)
            and torch.cuda.is_current_stream_capturing()
        )
        if self.cache is None and self.computation.cache and not captured:
            self.cache = self.computation.cache(self.prepare, self.weights, self.device, self.frozen)
        if self.cache is None or (captured and not self.frozen):  # nothing checks when an outer graph is replayed
            check()
            return self.compute(self.prepare(self.weights), sizes, *inputs)
        updates = self.cache.updates
        updates.start()
        if self.was_stale or not (self.ahead or self.pauses):
            check()
            self.was_stale = updates.happened()
        else:
            try:
                return self.launch(self.cache.values, inputs, sizes, functools.partial(self.check_weights, check))
            except _Stale:
                self.was_stale = True
        if self.was_stale and not self.cache.refresh() and self.replay:
            self.replay.graphs.clear()
        return self.launch(self.cache.values, inputs, sizes, lambda: None)

    def check_weights(self, check: Callable[[], None]) -> None:
        check()
        if self.cache.updates.happened():
            raise _Stale

    def compute(self, values: tuple, sizes: tuple, /, *inputs: torch.Tensor, **pause: Callable) -> Sequence:
        return self.computation.compute(self.device, *values, *inputs, *sizes, **pause)

    def launch(self, values: tuple, inputs: Sequence, sizes: tuple, check: Callable[[], None]) -> Sequence:
        work = functools.partial(self.computation.compute, self.device, *values, *inputs, *sizes)
        if self.replay:
            function = functools.partial(self.compute, values, sizes)
            work = functools.partial(self.replay.run, sizes, function, inputs, self.written)
        if self.pauses:
            outputs = work(pause=check) if self.replay else work(before_writing=check)
        else:
            outputs = _checked(work, check, self.ahead)
        if self.computation.writes:  # autograd and other caches learn of the kernels' updates
            changed = [*self.written_state, *(inputs[place] for place in self.written)]
            torch._C._increment_version([tensor for tensor in changed if not tensor.is_inference()])
        return outputs

"""Runs one bundle's kernels on whichever weights and inputs a graph hands over.

Dynamo has checked the shapes, types and settings. What it leaves open is checked here: which memory the weights are,
how the inputs are laid out and aligned, and whether they overlap where a kernel writes.
"""

from __future__ import annotations

import contextlib
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from kopt.backend.flat_model import call_places, flat_function, given_sizes, module_from
from kopt.backend.patterns import coverage_of
from kopt.backend.sizes import function_of, tuple_text
from kopt.backend.tally import BASELINE, Tally
from kopt.backend.variants import Guarded, Variants
from kopt.export.runtime.calls import _Unverified
from kopt.export.runtime.computation import Computation
from kopt.export.runtime.flatten import leaves_by_path
from kopt.export.runtime.precision import with_tf32
from kopt.export.runtime.support import _strided
from kopt.export.runtime.writes import overlap_check
from kopt.records import Bundle, TensorSpec

REMEMBERED_SIZES = 1024
_MOST_PLANS = 4096
_ALIGNMENT = 16
_ONLY_UNCOMPILED = "this winner needs its module, so it runs only after kopt.apply, and not inside a whole graph"
# The last argument may raise to call the work off. It runs while the device works, before anything is changed.
_Work = Callable[[Sequence[Tensor], tuple, Callable[[], None]], Sequence[Tensor]]
_Plan = tuple[Callable[[Sequence[Tensor]], None], _Work]  # with what must accept the inputs' addresses
# The ids of a model's tensors. Calls with this very object have the same weights, in the same memory.
Stamp = frozenset[int] | None
# Takes the inputs alone, the addresses of those that may have moved, and a last condition. It gives None where `run`
# must decide.
Rerun = Callable[[Sequence[Tensor], tuple, Callable[[], bool]], Sequence[Tensor] | None]


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda items: [items[place] for place in places]


def _strides_function(names: Sequence[Any], specs: Sequence[TensorSpec]) -> Callable[..., tuple]:
    return function_of(names, tuple_text(tuple_text(spec.stride) for spec in specs))


def laid_out(tensors: Sequence[Tensor], strides: tuple) -> Sequence[Tensor]:
    return tensors if (*map(Tensor.stride, tensors),) == strides else [*map(_strided, tensors, strides)]


class Server:
    def __init__(self, bundle: Bundle, tally: Tally, frozen: bool = False) -> None:
        assert bundle.binding.pattern is not None and bundle.original is not None
        self.bundle, self.tally, self.frozen = bundle, tally, frozen
        self.target = bundle.key.target.rstrip("af")
        self.pattern = pattern = bundle.binding.pattern
        self.names = [each.name for each in pattern.ranges]
        self.is_covered = coverage_of(pattern)
        self.state_places, self.input_places = [*pattern.weights, *pattern.buffers], call_places(pattern)
        self.state_of, self.inputs_of = picker(self.state_places), picker(self.input_places)
        self.input_strides = lru_cache(REMEMBERED_SIZES)(_strides_function(self.names, self.inputs_of(pattern.inputs)))
        self.output_strides = _strides_function(self.names, pattern.outputs)
        changed = {*bundle.info.conditions.written, *(pattern.inputs[place].path for place in pattern.written)}
        self.written = [place for place, spec in enumerate(pattern.inputs) if spec.path in changed]
        self._weights: dict[Hashable, _Weights] = {}
        self._stamped: tuple[Stamp, Callable[[], _Weights | None]] = None, lambda: None

    @cached_property
    def variants(self) -> Variants:
        return Variants(self.bundle, module_from(self.bundle.original or ""))

    @cached_property
    def original(self) -> Callable[[Sequence[Tensor], Sequence[int]], tuple]:
        """The pattern's own calls, with no kernel."""
        return flat_function(self.bundle.original or "", self.pattern)

    def run(self, tensors: Sequence[Tensor], sizes: tuple, layouts: Hashable, stamp: Stamp = None) -> Sequence[Tensor]:
        """The pattern's outputs, at sizes that it covers. `layouts` stands for the device and the weights' strides."""
        weights = self._weights_in(tensors, layouts, stamp)
        if weights.is_at_home():
            return self._run(weights, tensors, sizes)
        with weights.at_home():
            return self._run(weights, tensors, sizes)

    def _run(self, weights: _Weights, tensors: Sequence[Tensor], sizes: tuple) -> Sequence[Tensor]:
        try:
            inputs = self._as_audited(self.inputs_of(tensors), sizes)
            check, work = weights.plan(inputs, sizes)
            return work(inputs, sizes, partial(check, inputs))
        except _Unverified as cause:
            refusal = cause.args
        self.tally.miss(*refusal)
        return self.original(tensors, sizes)

    def rerun(self, tensors: Sequence[Tensor], sizes: tuple, layouts: Hashable, stamp: Stamp) -> Rerun | None:
        """For later calls under this stamp, at these sizes and layouts."""
        known = weakref.ref(self._weights_in(tensors, layouts, stamp))
        accepted: set[tuple] = set()

        def run(weights: _Weights, inputs: Sequence[Tensor], moved: tuple, holds: Callable) -> Sequence[Tensor] | None:
            check, work = weights.plan(inputs, sizes)
            if (is_new := moved not in accepted) and self._as_audited(inputs, sizes) is not inputs:
                return None

            def confirm() -> None:
                if not holds():
                    raise _Unverified("computation", "")
                if is_new:
                    check(inputs)
                    if len(accepted) < _MOST_PLANS:
                        accepted.add(moved)

            return work(inputs, sizes, confirm)

        def rerun(inputs: Sequence[Tensor], moved: tuple, holds: Callable[[], bool]) -> Sequence[Tensor] | None:
            if (weights := known()) is None:
                return None
            try:
                if weights.is_at_home():
                    return run(weights, inputs, moved, holds)
                with weights.at_home():
                    return run(weights, inputs, moved, holds)
            except _Unverified:
                return None

        return rerun if stamp and stamp.issuperset(map(id, self.state_of(tensors))) else None

    def _weights_in(self, tensors: Sequence[Tensor], layouts: Hashable, stamp: Stamp) -> _Weights:
        known_stamp, reference = self._stamped
        if stamp is known_stamp and (weights := reference()):
            return weights
        state, known = self.state_of(tensors), self._weights
        weights = known.get(key := (layouts, *map(id, state)))
        if weights is None or weights.addresses != [*map(Tensor.data_ptr, state)]:
            # Layers that share a graph each have weights of their own, and so do models.
            weights = known[key] = _Weights(self, state, tensors[0].device, lambda _: known.pop(key, None))
        if stamp and stamp.issuperset(map(id, state)):
            self._stamped = stamp, weakref.ref(weights)
        return weights

    def layouts_of(self, tensors: Sequence[Tensor]) -> Hashable:
        return tensors[0].device, *map(Tensor.stride, self.state_of(tensors))

    def release(self) -> None:
        """Lets go of memory that has been replaced, as by `Module.to`."""
        for key, weights in list(self._weights.items()):
            if weights.addresses != [each.data_ptr() for owner in weights.owners if (each := owner()) is not None]:
                self._weights.pop(key, None)

    def _as_audited(self, inputs: Sequence[Tensor], sizes: tuple) -> Sequence[Tensor]:
        strides = self.input_strides(*sizes)
        if (*map(Tensor.stride, inputs),) == strides and not math.gcd(*map(Tensor.data_ptr, inputs)) % _ALIGNMENT:
            return inputs
        fitting = []
        for place, tensor, stride in zip(self.input_places, inputs, strides, strict=True):
            axes = zip(tensor.shape, tensor.stride(), stride, strict=True)
            if any(size > 1 and step and not audited for size, step, audited in axes):
                raise _Unverified("layout", "an input was audited only as an expanded tensor; optimise it on this call")
            copy = _strided(tensor, stride)
            copy = _strided(copy.clone(), stride) if copy.data_ptr() % _ALIGNMENT else copy
            if place in self.written and copy.data_ptr() != tensor.data_ptr():
                raise _Unverified("layout", "it writes to an input that has gaps or is off alignment; pass a clone")
            fitting.append(copy)
        return fitting


class _Weights:
    """One set of weights, with all that kernels keep for it. It ends with the first of them."""

    def __init__(self, server: Server, state: Sequence[Tensor], device: torch.device, on_end: Callable) -> None:
        self._server, self._device = server, device
        self._gpu = device.index if device.type == "cuda" else None
        self.owners = [weakref.ref(tensor, on_end) for tensor in state]
        self.addresses = [*map(Tensor.data_ptr, state)]
        specs = server.state_of(server.pattern.inputs)
        self._tensors = {spec.path: tensor.detach() for spec, tensor in zip(specs, state, strict=True)}
        self._owner_of = dict(zip(self._tensors, self.owners, strict=True))
        self._workers: dict[Computation, _Work] = {}
        self._plans: dict[tuple, _Plan] = {}
        self._guarded: Guarded | None = None

    def is_at_home(self) -> bool:
        """Whether the thread is as kernels need it. The pattern has its own casts."""
        has_modes = torch._C._is_any_autocast_enabled() or torch.is_grad_enabled()
        return not has_modes and (self._gpu is None or self._gpu == torch._C._cuda_getDevice())

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        with (
            torch._C._DisableAutocast(),
            torch.set_grad_enabled(self._server.bundle.backward),
            contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu),
        ):
            yield

    def plan(self, inputs: Sequence[Tensor], sizes: tuple) -> _Plan:
        if (plan := self._plans.get(sizes)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[sizes] = self._plan(inputs, sizes)
        return plan

    def _plan(self, inputs: Sequence[Tensor], sizes: tuple) -> _Plan:
        server = self._server
        variant = server.bundle.variant_at(dict(zip(server.names, sizes, strict=True)))
        loaded = server.variants.load(variant)
        if loaded is None:
            raise _Unverified(BASELINE, "")
        if variant.llm or not isinstance(loaded, tuple) or not all(isinstance(each, Computation) for each in loaded):
            return _accept, self._behind_its_guard()
        computation = next((each for each in loaded if _covers(each, sizes)), None)
        if computation is None:
            raise _Unverified("shape", "no kernel covers this call; optimise it on such calls")
        work = self._workers.get(computation) or self._workers.setdefault(computation, self._worker(computation))
        if not server.written:
            return _accept, work
        paths = [spec.path for spec in server.inputs_of(server.pattern.inputs)]
        writes = [server.pattern.inputs[place].path for place in server.written]
        return overlap_check(writes, dict(zip(paths, inputs, strict=True)), self._tensors), work

    def _worker(self, computation: Computation) -> _Work:
        """A seed is a function of weights and inputs, and needs neither a module nor a guard."""
        server, pattern = self._server, self._server.pattern
        paths = [spec.path for spec in server.inputs_of(pattern.inputs)]
        try:
            weights = [self._tensors[path] for path in computation.weights]
            arguments = picker([paths.index(path) for path in computation.tensor_paths])
            places = _output_places(computation)
            results = picker([places[spec.path] for spec in pattern.outputs])
        except (KeyError, ValueError, IndexError, AttributeError):
            raise _Unverified("compiled", _ONLY_UNCOMPILED) from None
        bound: Any = computation.bind(weights, self._device, server.frozen)
        if server.bundle.backward:  # gradients go to the weights themselves, which it must not keep alive
            bound.weight_at = lambda path, owners=self._owner_of: owners[path]()
        if server.variants.uses_tf32:
            bound = with_tf32(bound)
        hit = server.tally.hit

        def work(inputs: Sequence[Tensor], sizes: tuple, check: Callable[[], None]) -> Sequence[Tensor]:
            outputs = results(bound(arguments(inputs), sizes, check))
            hit()
            return outputs

        return work

    def _behind_its_guard(self) -> _Work:
        """An LLM's class, or a baseline, runs as it was audited: on a `Model`, behind the exported file's guard."""
        server = self._server
        if server.bundle.binding.subject != "graph":
            raise _Unverified("compiled", _ONLY_UNCOMPILED)
        if self._guarded is None:
            kind = server.variants.original.Model
            with torch.device("meta"):
                module = object.__new__(kind)
                (server.variants.construct or kind.__init__)(module)
            for path, tensor in self._tensors.items():
                if path in module._parameters:
                    own = self._owner_of[path]() if module._parameters[path].requires_grad else None
                    if not isinstance(own, torch.nn.Parameter | None):
                        raise _Unverified("gradients", "a weight is now computed from others; optimise it as it is")
                    tensor = torch.nn.Parameter(tensor, False) if own is None else own
                setattr(module, path, tensor)
            self._guarded = server.variants.guard(module, server.tally, server.frozen)
        guarded, given = self._guarded, picker([server.names.index(name) for name in given_sizes(server.pattern)])

        def work(inputs: Sequence[Tensor], sizes: tuple, check: Callable[[], None]) -> Any:
            check()
            return guarded((*inputs, *given(sizes)), {})

        return work


def _accept(inputs: Sequence[Tensor]) -> None:
    """Inputs may overlap where nothing is written."""


def _covers(computation: Computation, sizes: tuple) -> bool:
    bounds = computation.ranges.bounds.values() if computation.ranges else ()
    is_inside = all(low <= size <= high for (low, high), size in zip(bounds, sizes, strict=True))
    return is_inside and (not computation.requires or computation.requires(*sizes))


class _Places:
    """Stands for a computation's outputs, so that its `result` shows where each of them goes."""

    def __getitem__(self, place: int) -> Tensor:
        return torch.tensor(place, device="cpu")


def _output_places(computation: Computation) -> dict[str, int]:
    if computation.carried or computation.on_host:
        raise ValueError("it needs its module")
    result = computation.result(_Places(), (), {}) if computation.result else _Places()[0]
    return {path: int(leaf) for path, leaf in leaves_by_path(result).items() if isinstance(leaf, Tensor)}

"""CUDA graph replay that can stand in for an ordinary call."""

import collections
import contextlib
import functools
import gc
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from kopt.export.runtime.memory import _allocator, _borrowed

_MOST_GRAPHS = 512  # of one Replay
_FEW_SHAPES = 8  # are recorded when they first come; of more, as a growing cache has, many never come again
_MOST_DIRECT_GRAPHS = 4  # of one shape
_CALLS_TO_EVICT = 8  # a shape that has come so often takes the place of the graph that was used longest ago
_CALLS_TO_MOVE = 4  # likewise for costly inputs that have come so often in a row at new addresses
_POOL_BYTES = 2**30  # the pool starts afresh beyond this, or beyond twice the largest graph if that is more
_LARGE_BYTES = 2**18
_SMALL_ELEMENTS = 8192  # one kernel copies many tensors, but gives a whole chunk of each to a single block
_MANY_COPIES = 8  # whose launches cost more than that


class _Pool:
    """The memory that all graphs on a device share. Nothing in it outlasts a call, so calls take turns."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self.users: weakref.WeakSet[Replay] = weakref.WeakSet()
        self.last_stream = torch.cuda.current_stream(device)
        self.last_handle = self.last_stream.cuda_stream
        self.reserved = self.largest = 0
        self.failed: list[Any] = []

    def take_turn(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_stream(self.last_stream)
        self.last_stream, self.last_handle = stream, stream.cuda_stream

    def clear(self) -> None:
        for user in self.users:
            user.graphs.clear()

    def record(self, work: Callable[[Callable], Any]) -> tuple[list, Any]:
        """The graphs of `work(split)`, which begins another at each `split()`, and its result."""
        collects = gc.isenabled()
        gc.disable()  # destroying another graph would spoil the capture, or the pool
        try:
            if self.reserved > max(_POOL_BYTES, 2 * self.largest):
                self.clear()
            if not any(user.graphs for user in self.users):  # a pool ends with its last graph
                torch.cuda.empty_cache()
                self.handle, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
                self.reserved = 0
            before = torch.cuda.memory_reserved(self.device)
            with torch.cuda.stream(self.stream):
                recorded = self.capture(work)
            growth = torch.cuda.memory_reserved(self.device) - before
            self.reserved, self.largest = self.reserved + growth, max(self.largest, growth)
            return recorded
        finally:
            if collects:
                gc.enable()

    def capture(self, work: Callable[[Callable], Any]) -> tuple[list, Any]:
        parts: list[Any] = []

        def split() -> None:
            if parts:
                self.end(parts[-1])
            parts.append(self.begin(self.handle))

        split()
        try:
            return parts, work(split)
        finally:
            if parts[-1] not in self.failed:
                self.end(parts[-1])

    def begin(self, handle: Any) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it makes the random generator's tensors, which later captures update
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
        return graph

    def end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Torch 2.11 leaves the allocators and the random generator in the middle of a failed capture.
            self.failed.append(graph)  # the host's allocator still refers to it
            self.clear()
            with contextlib.suppress(RuntimeError):  # later releases have done this
                torch._C._cuda_endAllocateToPool(self.device.index, self.handle)
                torch._C._cuda_releasePool(self.device.index, self.handle)
            sound = self.begin(torch.cuda.graph_pool_handle())
            torch.zeros(1, device=self.device)
            sound.capture_end()
            raise


_pool_of = functools.cache(_Pool)


def _is_capturing(device: torch.device) -> bool:
    return bool(torch._C._cuda_getCurrentRawStream(device.index)) and torch.cuda.is_current_stream_capturing()


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats that `expand` makes, which cannot be written to."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def _batches(slots: Sequence[torch.Tensor]) -> list[list[int]]:
    """Their places, by the launch that copies them."""
    kinds = collections.defaultdict(list)
    many = {dtype for dtype, count in collections.Counter(s.dtype for s in slots).items() if count >= _MANY_COPIES}
    for place, slot in enumerate(slots):
        kinds[slot.dtype if slot.numel() <= _SMALL_ELEMENTS or slot.dtype in many else place].append(place)
    return [*kinds.values()]


class _Results:
    """Copies a graph's outputs out of the pool, in few launches."""

    def __init__(self, outputs: Sequence, given: Sequence, device: torch.device) -> None:
        # A result that is an input, or an earlier result, is that very tensor again.
        known = [*map(id, given), *map(id, outputs)]
        own = {id(each): each for each in outputs if known.index(id(each)) >= len(given)}
        self.others = [each for each in own.values() if not torch.is_tensor(each)]
        tensors = [each for each in own.values() if torch.is_tensor(each)]
        order = [*map(id, given), *map(id, tensors), *map(id, self.others)]
        self.places, self.device = [order.index(id(each)) for each in outputs], device
        self.sources = [*map(_borrowed, tensors)]
        like = [torch.empty_like(each, device="meta") for each in tensors]
        self.layouts = [(*each.shape,) for each in like], [each.stride() for each in like], [x.dtype for x in like]
        self.batches = [([self.sources[at] for at in batch], batch) for batch in _batches(self.sources)]

    def take(self, inputs: Sequence) -> list:
        copies = [*map(_allocator(self.device), *self.layouts)]
        for sources, batch in self.batches:
            _copy_each([*map(copies.__getitem__, batch)], sources)
        return [*map([*inputs, *copies, *self.others].__getitem__, self.places)]


def _copy_each(targets: list, sources: list) -> None:
    torch._foreach_copy_(targets, sources) if len(targets) > 1 else targets[0].copy_(sources[0])


class _Graph:
    """One recording. It reads the inputs that have `addresses` where they are, and the others from copies."""

    def __init__(self, pool: _Pool, function: Callable, inputs: Sequence, addresses: tuple, pauses: bool) -> None:
        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            with torch.inference_mode(tensor.is_inference()):  # compiled code would notice any difference
                slot = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
                return slot.requires_grad_(tensor.requires_grad)

        def work(split: Callable) -> tuple[list, Sequence]:
            given = [each if address else stand_in(each) for each, address in zip(inputs, addresses, strict=True)]
            return given, function(*given, before_writing=split) if pauses else function(*given)

        self.parts, (given, outputs) = pool.record(work)
        if any(torch.is_tensor(output) and output.device != pool.device for output in outputs):
            raise RuntimeError("a result is not on the GPU")
        self.copied = [place for place, address in enumerate(addresses) if not address]
        self.expanded = any(0 in inputs[place].stride() for place in self.copied)
        self.slots = [_distinct(_borrowed(given[place])) for place in self.copied]
        self.batches = [([self.slots[at] for at in batch], batch) for batch in _batches(self.slots)]
        self.results = _Results(outputs, given, pool.device)

    def run(self, inputs: Sequence, written: Collection[int], pause: Callable | None) -> list[torch.Tensor]:
        if self.copied:
            sources = [_distinct(inputs[place]) if self.expanded else inputs[place] for place in self.copied]
            for slots, batch in self.batches:
                _copy_each(slots, [*map(sources.__getitem__, batch)])
        self.parts[0].replay()
        if pause:
            pause()
            self.parts[1].replay()
        for _, batch in self.batches if written else ():
            if changed := [at for at in batch if self.copied[at] in written]:
                _copy_each([sources[at] for at in changed], [self.slots[at] for at in changed])
        return self.results.take(inputs)


class Replay:
    """Runs functions from CUDA graphs, with no check of its own that they still do what was recorded."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, _pool_of(device)
        self.pool.users.add(self)
        self.graphs: collections.OrderedDict[tuple, _Graph] = collections.OrderedDict()
        self.calls: collections.Counter[Hashable] = collections.Counter()  # by key, of those with no graph
        self.are_costly: dict[Hashable, list[bool]] = {}
        self.recent: collections.deque[tuple] = collections.deque(maxlen=2 * _CALLS_TO_MOVE)
        self.failure = ""  # why everything now runs unreplayed

    def run(
        self,
        key: Hashable,
        function: Callable,
        inputs: Sequence,
        written: Collection[int] = (),
        before_writing: Any = None,
    ) -> Sequence[torch.Tensor]:
        """What `function(*inputs)` returns, tensors and sizes. Equal keys mean the same work on the same layouts.

        `written` are the places of the inputs that it changes. If `before_writing` is given, the function takes
        such an argument and calls it once, and the given one runs at that point of every call.
        """
        pause = before_writing
        pool, handle = self.pool, torch._C._cuda_getCurrentRawStream(self.device.index)
        can_replay = not self.failure and not (handle and torch.cuda.is_current_stream_capturing())
        if can_replay and key in self.calls:
            with pool.lock:
                found = key, (*map(torch.Tensor.data_ptr, inputs),)
                if found not in self.graphs:
                    found = self.choose(key, function, inputs, found[1], written, bool(pause))
                if graph := self.graphs.get(found):
                    if handle != pool.last_handle:
                        pool.take_turn()
                    outputs = graph.run(inputs, written, pause)
                    self.graphs.move_to_end(found)
                    return outputs
        outputs = function(*inputs, before_writing=pause) if pause else function(*inputs)
        if can_replay:
            self.note_call(key, function, inputs, written, bool(pause))
        return outputs

    def note_call(
        self, key: Hashable, function: Callable, inputs: Sequence, written: Any, pauses: bool = False
    ) -> None:
        """A call that ran as usual has compiled and tuned. Recording runs nothing, so state changes once a call."""
        with self.pool.lock:
            self.calls[key] += 1
            if self.calls[key] == 1 and not self.failure and not _is_capturing(self.device):
                addresses = (*map(torch.Tensor.data_ptr, inputs),)
                costly = self.costly(key, inputs, addresses, written)
                self.recent.extend([(key, addresses), (key, costly)])
                if not any(costly) and len(self.calls) <= _FEW_SHAPES and len(self.graphs) < _MOST_GRAPHS:
                    self.record((key, costly), function, inputs, pauses)

    def choose(
        self, key: Hashable, function: Callable, inputs: Sequence, addresses: tuple, written: Any, pauses: bool
    ) -> tuple:
        """Inputs whose addresses repeat need no copies: all of them, or else the costly ones."""
        whole, partial = (key, addresses), (key, self.costly(key, inputs, addresses, written))
        repeated = whole if whole in self.recent else partial if partial in self.recent else None
        self.recent.extend((whole, partial))
        if repeated and repeated not in self.graphs and any(repeated[1]) and self.has_room(key):
            self.record(repeated, function, inputs, pauses)
            return repeated
        if partial in self.graphs:
            return partial
        if any(partial[1]) and [*self.recent][1::2].count(partial) == _CALLS_TO_MOVE and (old := self.direct(key)):
            del self.graphs[old[0]]  # as when each generation has a new cache
            self.record(partial, function, inputs, pauses)
            return partial
        copying = key, (0,) * len(inputs)
        if copying not in self.graphs and (len(self.graphs) < _MOST_GRAPHS or self.calls[key] >= _CALLS_TO_EVICT):
            self.record(copying, function, inputs, pauses)
        return copying

    def costly(self, key: Hashable, inputs: Sequence, addresses: tuple, written: Collection[int]) -> tuple:
        """The addresses of the inputs that are large or written to, and 0 for the others."""
        if key not in self.are_costly:
            self.are_costly[key] = [at in written or each.nbytes >= _LARGE_BYTES for at, each in enumerate(inputs)]
        return (*map(operator.mul, addresses, self.are_costly[key]),)

    def has_room(self, key: Hashable) -> bool:
        return len(self.graphs) < _MOST_GRAPHS // 2 and len(self.direct(key)) < _MOST_DIRECT_GRAPHS

    def direct(self, key: Hashable) -> list[tuple]:
        """Its graphs that read an input where it is, from the one used longest ago."""
        return [found for found in self.graphs if found[0] == key and any(found[1])]

    def record(self, found: tuple, function: Callable, inputs: Sequence, pauses: bool) -> None:
        try:
            if any(tensor.device != self.device for tensor in inputs):
                raise RuntimeError("an input is not on the GPU")
            self.graphs[found] = _Graph(self.pool, function, inputs, found[1], pauses)
        except Exception as error:  # it waits for the device, or its memory does not fit twice
            cause = error.__context__ or error  # ending a spoilt capture fails too, and says less
            self.failure = f"{type(cause).__name__}: {cause}".splitlines()[0]
            self.graphs.clear()
        if len(self.graphs) > _MOST_GRAPHS:
            (evicted, _), _ = self.graphs.popitem(last=False)
            self.calls[evicted] = 1

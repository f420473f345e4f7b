"""Finds the calls after a convolution that its kernel can do while the tile is still in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import fx, ops

from kopt.synth.codegen.addresses import strides_over
from kopt.synth.codegen.pointwise import Chain, epilogue
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.conv.matching import Convolution, Pool, Reduction, pool_of, reduction_of

aten = ops.aten

CHANNEL = 1
_MOST_CHANNELS = 256  # that one tile can hold
_LEAST_CELLS = 256  # for each multiprocessor
_LEAST_OUTPUTS = 4096  # likewise
_DEEP = 1024  # products in one output's sum
_SOFTMAXES = {aten.softmax.int: "softmax", aten.log_softmax.int: "log_softmax"}


@dataclass(frozen=True)
class Step:
    """A chain, or the name of an operation across channels."""

    action: Chain | str
    axes: tuple[int, ...]  # which of the convolution's axes the tensor still has


@dataclass
class Tail:
    result: fx.Node
    axes: tuple[int, ...]
    early: list[Step] = field(default_factory=list)
    pool: Pool | None = None
    late: list[Step] = field(default_factory=list)  # after the pool
    total: Reduction | None = None  # a sum or a mean over at least every spatial axis, which ends the tail
    nodes: list[fx.Node] = field(default_factory=list)

    @property
    def operands(self) -> list[fx.Node]:
        chains = (step.action for step in self.early + self.late if isinstance(step.action, Chain))
        return [operand for chain in chains for operand in chain.operands]

    @property
    def needs_all_channels(self) -> bool:
        return any(isinstance(step.action, str) for step in self.early + self.late)

    @property
    def end(self) -> fx.Node:
        return self.total.result if self.total else self.result

    def add(self, action: Chain | str, result: fx.Node, *nodes: fx.Node) -> None:
        (self.late if self.pool else self.early).append(Step(action, self.axes))
        self.result = result
        self.nodes += nodes


def bare_tail(convolution: Convolution) -> Tail:
    return Tail(convolution.node, tuple(range(convolution.rank + 2)), nodes=[convolution.node])


def tail_of(graph: Graph, convolution: Convolution, units: int) -> Tail:
    tail = bare_tail(convolution)
    while True:
        chain = epilogue(graph, tail.result)
        if chain.nodes and graph.can_delay_all(tail.nodes, chain.result):
            tail.add(chain, chain.result, *chain.nodes)
        user = only_user(tail.result)
        if user is None or user.args[:1] != (tail.result,) or not graph.can_delay_all(tail.nodes, user):
            return tail
        if not (_take_channels(tail, user) or _take_pool(tail, user, convolution, units)):
            tail.total = _total(tail, user)
            return tail


def _take_channels(tail: Tail, user: fx.Node) -> bool:
    if CHANNEL not in tail.axes or not 1 < value(tail.result).shape[CHANNEL] <= _MOST_CHANNELS:
        return False
    if is_call(user, *_SOFTMAXES):
        named = arguments(user)
        if named["dim"] % len(tail.axes) != CHANNEL or named["dtype"] is not None:
            return False
        tail.add(_SOFTMAXES[user.target], user, user)
        return True
    reduction = reduction_of(user)
    if reduction is None or reduction.dims != (CHANNEL,):
        return False
    tail.add(reduction.kind, reduction.result, user)
    _drop_axes(tail, reduction)
    return True


def _take_pool(tail: Tail, user: fx.Node, convolution: Convolution, units: int) -> bool:
    shape = value(tail.result).shape
    if len(shape) != convolution.rank + 2 or tail.late:
        return False
    pool, reduction = pool_of(user), reduction_of(user)
    if reduction and reduction.kind != "logsumexp" and reduction.dims[0] > CHANNEL and not _total(tail, user):
        pool = Pool(reduction.kind, tuple(size if d in reduction.dims else 1 for d, size in enumerate(shape))[2:])
    if pool is None or (tail.pool and tail.pool.kind != pool.kind):
        return False
    cells = typical(shape[0]) * math.prod(size // width for size, width in zip(shape[2:], pool.window, strict=True))
    if tail.pool:
        pool = Pool(pool.kind, tuple(a * b for a, b in zip(tail.pool.window, pool.window, strict=True)))
    if convolution.transposed and any(a % b for a, b in zip(pool.window, convolution.stride, strict=True)):
        return False
    # One program does a whole window, so much work in few cells would leave the device idle.
    if math.prod(pool.window) > 8 and cells < units * _LEAST_CELLS:
        return False
    is_deep = value(convolution.input).shape[CHANNEL] * math.prod(convolution.kernel) >= _DEEP
    if is_deep and cells * shape[CHANNEL] < units * _LEAST_OUTPUTS:
        return False
    for step in tail.early:
        if isinstance(step.action, Chain):
            whole = value(step.action.source).shape
            if any(any(strides_over(operand, whole)[2:]) for operand in step.action.operands):
                return False
    tail.pool, tail.result = pool, reduction.result if reduction else user
    tail.nodes.append(user)
    if reduction:
        _drop_axes(tail, reduction)
    return True


def _total(tail: Tail, user: fx.Node) -> Reduction | None:
    reduction = reduction_of(user)
    spatial = {dim for dim, axis in enumerate(tail.axes) if axis > CHANNEL}
    return reduction if reduction and reduction.kind in ("sum", "mean") and spatial <= set(reduction.dims) else None


def _drop_axes(tail: Tail, reduction: Reduction) -> None:
    if not reduction.keepdim:
        tail.axes = tuple(axis for dim, axis in enumerate(tail.axes) if dim not in reduction.dims)

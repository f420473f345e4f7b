"""Reads convolutions, pools and reductions in the form that the recipes use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx, ops

from kopt.synth.graph.ir import arguments, is_call, value
from kopt.synth.graph.sizes import always

aten = ops.aten

FORWARD = (aten.conv1d, aten.conv2d, aten.conv3d)
TRANSPOSED = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
AVERAGE_POOLS = (aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d)
_MAX_POOLS = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
_ADAPTIVE_POOLS = (aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
NEAREST = (
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)
_REPEATS = (1, 2, 3, 4)  # the library multiplies by the inverse, which for some larger factors rounds to a neighbour
_REDUCTIONS = {
    aten.sum.dim_IntList: "sum",
    aten.sum.default: "sum",
    aten.mean.dim: "mean",
    aten.mean.default: "mean",
    aten.amax.default: "max",
    aten.amin.default: "min",
    aten.max.dim: "max",
    aten.min.dim: "min",
    aten.logsumexp.default: "logsumexp",
}


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides along each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def axes(
        self, outputs: Sequence[int], inputs: Sequence[int], strides: Sequence[int]
    ) -> tuple[tuple[int, ...], ...]:
        """As kernels take them: for each, these three, then the step, the padding, the dilation and the taps."""
        return tuple(zip(outputs, inputs, strides, self.stride, self.padding, self.dilation, self.kernel, strict=True))


@dataclass(frozen=True)
class Convolution:
    node: fx.Node
    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis; the output's size tells the rest
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(value(self.weight).shape[2:])

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.padding, self.dilation)

    @property
    def is_matmul(self) -> bool:
        """Whether tensor cores can serve it, as they cannot a depthwise one."""
        return self.groups == 1 or value(self.weight).shape[1] > 1


@dataclass(frozen=True)
class Pool:
    """Windows that neither overlap nor leave gaps."""

    kind: str  # "max", "min", "sum" or "mean"
    window: tuple[int, ...]


@dataclass(frozen=True)
class Reduction:
    kind: str  # a pool's kinds, or "logsumexp"
    dims: tuple[int, ...]
    keepdim: bool
    result: fx.Node


def convolution_of(node: fx.Node) -> Convolution | None:
    """None unless `node` is a convolution of a batch."""
    if not is_call(node, *FORWARD, *TRANSPOSED):
        return None
    named = arguments(node)
    weight = value(named["weight"])
    if value(named["input"]).dim() != weight.dim() or value(node).numel() == 0 or weight.numel() == 0:
        return None
    rank = weight.dim() - 2
    dilation = _each_axis(named["dilation"], rank)
    padding = named["padding"]
    if isinstance(padding, str):
        reaches = (step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True))
        padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
    stride, padding = _each_axis(named["stride"], rank), _each_axis(padding, rank)
    tensors = named["input"], named["weight"], named["bias"]
    extra = _each_axis(named.get("output_padding", 0), rank)
    return Convolution(node, *tensors, stride, padding, dilation, named["groups"], is_call(node, *TRANSPOSED), extra)


def window_of(pool: fx.Node) -> Window:
    named, rank = arguments(pool), int(pool.target.overloadpacket.__name__[-2])
    settings = named["kernel_size"], named["stride"] or named["kernel_size"], named["padding"], named.get("dilation", 1)
    return Window(*(_each_axis(each, rank) for each in settings))


def repeats_of(node: fx.Node) -> tuple[int, ...] | None:
    """How often an upsampling repeats each input along each axis. None unless that is all it does."""
    if not is_call(node, *NEAREST):
        return None
    sizes = zip(value(node).shape[2:], value(node.args[0]).shape[2:], strict=True)
    counts = tuple(next((each for each in _REPEATS if always(new == each * old)), 0) for new, old in sizes)
    return counts if all(counts) and tuple(arguments(node)["scale_factors"] or counts) == counts else None


def pool_of(node: fx.Node) -> Pool | None:
    """None unless `node` pools every spatial axis of a batch."""
    family = next((each for each in (AVERAGE_POOLS, _MAX_POOLS) if is_call(node, *each)), None)
    if family is None:
        return None
    named = arguments(node)
    slide = window_of(node)
    window, rank = slide.kernel, len(slide.kernel)
    is_tiled = slide.stride == window and not any(slide.padding)
    is_plain = set(slide.dilation) == {1} and named.get("divisor_override") is None
    sizes = value(node.args[0]).shape[2:]
    if not is_tiled or not is_plain or len(sizes) != rank:
        return None
    if named["ceil_mode"] and any(size % width for size, width in zip(sizes, window, strict=True)):
        return None
    return Pool("mean" if family is AVERAGE_POOLS else "max", window)


def reduction_of(node: fx.Node) -> Reduction | None:
    """None unless `node` reduces whole axes, keeps the dtype, and has no reader of its indices."""
    if is_call(node, *_ADAPTIVE_POOLS):
        rank = _ADAPTIVE_POOLS.index(node.target.overloadpacket) + 1
        sizes = value(node).shape
        is_global = all(size == 1 for size in sizes[-rank:])
        return Reduction("mean", tuple(range(len(sizes) - rank, len(sizes))), True, node) if is_global else None
    if not is_call(node, *_REDUCTIONS):
        return None
    named, rank = arguments(node), value(node.args[0]).dim()
    result = node
    if is_call(node, aten.max.dim, aten.min.dim):
        if len(node.users) != 1 or next(iter(node.users)).args[1:] != (0,):
            return None
        result = next(iter(node.users))
    if rank == 0 or value(result).dtype != value(node.args[0]).dtype:
        return None
    dims = [named["dim"]] if isinstance(named.get("dim"), int) else named.get("dim") or range(rank)
    return Reduction(
        _REDUCTIONS[node.target], tuple(sorted(d % rank for d in dims)), bool(named.get("keepdim")), result
    )


def _each_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    sizes = (setting,) if isinstance(setting, int) else tuple(setting)
    return sizes * rank if len(sizes) == 1 else sizes

"""Decides whether a convolution's kernel rounds its operands to TF32's 11 bits, or keeps fp32's accuracy.

cuDNN may round by default, but for some shapes it picks a true fp32 kernel, and then a candidate may not round either.
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from kopt.judge.task.precision import deterministic_cudnn
from kopt.records.target import Dot
from kopt.synth.codegen.formulas import HALVES
from kopt.synth.codegen.tf32 import round_to_tf32
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context, DeviceTurn
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import allocate, dense_spec, spec_of
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED, Convolution, convolution_of

_FEW_CHANNELS = 8
_LARGEST_PROBE = 2**26  # elements of input and output: a seeder has little of the device's memory
_FINER_THAN_TF32 = 1 + 2**-15


def dot_of(graph: Graph, convolution: Convolution, context: Context) -> Dot | None:
    """None leaves it to the library. Every recipe asks this, so that a seed has one answer."""
    dtype = value(convolution.weight).dtype
    if dtype in HALVES:
        return context.dot(dtype, dtype) if half_method(context) == "own" else None
    # The options are those of the first asking, before any convolution had been replaced.
    answer = context.choose("convolutions", context.offered.get("convolutions") or _methods(graph, context))
    if answer == "matched":
        answer = "split" if _signature(convolution) in context.exact_convolutions else "rounded"
    return None if answer == "library" else context.dot(dtype, dtype, may_round=answer == "rounded")


def half_method(context: Context) -> str:
    """For 16-bit convolutions. "cudnn" is the library too, with its calls that also add a residual and apply a ReLU."""
    options = ("own", "library") if context.target.has_tensor_cores else ("library", "own")
    has_cudnn = context.channels_last and context.target.has_tensor_cores
    return context.choose("16-bit convolutions", options + ("cudnn",) * has_cudnn)


def _methods(graph: Graph, context: Context) -> tuple[str, ...]:
    """The likeliest to win comes first."""
    if not context.target.has_tensor_cores:
        return "library", "fp32"
    if not context.cudnn_tf32:
        return "split", "library"
    if context.exact_convolutions:
        return "matched", "rounded", "split", "library"
    if all(not each.transposed and value(each.input).shape[1] <= _FEW_CHANNELS for each in _convolutions(graph)):
        return "split", "rounded", "library"
    return "rounded", "split", "library"


def rounded_once(graph: Graph, weight: fx.Node) -> fx.Node:
    """A contiguous weight at the nearest TF32 values."""
    layout = dense_spec(value(weight).shape, torch.float32)
    use = Use("rounded_weight", "")
    use.call(round_to_tf32, x=weight)
    return graph.once(use.launch(graph, returns=layout))


def exact_in_library(graph: Graph, device_turn: DeviceTurn) -> frozenset[Hashable]:
    """Runs each convolution on the device, and names those that come out unrounded.

    A lone convolution needs no probe: there is a seed for either answer.
    """
    dense = [each for each in _convolutions(graph) if each.is_matmul]
    distinct = {_signature(each): each for each in dense if value(each.node).dtype == torch.float32}
    if len(distinct) < 2:
        return frozenset()
    with device_turn(), deterministic_cudnn(True):  # as the judge runs the reference
        return frozenset(signature for signature, each in distinct.items() if _is_exact(each, graph.device))


def _is_exact(convolution: Convolution, device: torch.device) -> bool:
    node = convolution.node
    batch = value(node).shape[0]
    # Fewer samples must do for a large layer: the choice of kernel depends mostly on its channels.
    samples = min(batch, _LARGEST_PROBE * batch // (value(convolution.input).numel() + value(node).numel()))
    if samples == 0:
        return False

    def zeros(tensor: fx.Node) -> torch.Tensor:
        like = allocate(spec_of(value(tensor)), torch.device("meta"))
        return torch.zeros_like(like[:samples] if tensor is convolution.input else like, device=device)

    tensors = {each: zeros(each) for each in node.all_input_nodes}
    tensors[convolution.input].fill_(_FINER_THAN_TF32)
    # One tap copies the input. The middle one is the likeliest to miss the padding.
    tensors[convolution.weight][0, 0, *(size // 2 for size in convolution.kernel)] = 1.0
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), tensors.__getitem__)
    return abs(node.target(*args, **kwargs).max().item() - _FINER_THAN_TF32) < 2**-17


def _convolutions(graph: Graph) -> list[Convolution]:
    return list(filter(None, map(convolution_of, graph.find(*FORWARD, *TRANSPOSED))))


def _signature(convolution: Convolution) -> Hashable:
    """What stays the same when a recipe folds something into the weights, or changes the layout."""
    shapes = (tuple(value(each).shape) for each in (convolution.input, convolution.weight, convolution.node))
    return (*shapes, convolution.stride, convolution.dilation, convolution.transposed)

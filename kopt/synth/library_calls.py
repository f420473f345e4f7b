"""Helps the libraries with the calls that no kernel took. Every seed gets this, whatever its recipes."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value, written_by
from kopt.synth.graph.recorder import Recorder
from kopt.synth.graph.shapes import CONVOLUTIONS, MATMULS
from kopt.synth.graph.simplify import simplify
from kopt.synth.graph.sizes import general_answer, is_fixed, smallest, typical

aten = torch.ops.aten

_ALIGNMENT = 16  # bytes; cuBLAS has its fast kernels only for rows that start at multiples of this
_WORTH_PADDING = 64  # multiply-adds for each element that has to be copied in the call
_FEW_ROWS = 8
_SMALL_MATMUL = 2**24  # multiply-adds
_WORTH_ONEDNN = 2**21  # likewise: each of its calls takes some microseconds longer to start
_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_BACKEND_CALLS = {
    aten._scaled_dot_product_cudnn_attention: "cudnn",
    aten._scaled_dot_product_flash_attention: "flash",
    aten._scaled_dot_product_efficient_attention: "efficient",
    aten._scaled_dot_product_flash_attention_for_cpu: "flash",
}


def pad_matmuls(graph: Graph, context: Context) -> None:
    """Pads odd widths with zeros. Inductor does so too, after timing both ways, but pads a weight in every call."""
    for node in graph.find(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm):
        takes_tensor_cores = value(node).itemsize == 2 or (value(node).dtype == torch.float32 and context.matmul_tf32)
        if not context.target.has_tensor_cores or not takes_tensor_cores or not value(node).is_floating_point():
            continue
        left, right = node.args[1:3] if is_call(node, aten.addmm) else node.args[:2]
        if min(value(left).dim(), value(right).dim()) < 2 or storages(node) & graph.written_storages():
            continue
        depth, width = value(left).shape[-1], value(node).shape[-1]
        more_depth, more_width = (_missing(size, value(node).itemsize) for size in (depth, width))
        if not (more_depth or more_width) or graph.is_weight(node):
            continue
        copied = [left] * bool(more_depth) + [right] * (not graph.is_weight(right))
        elements = sum(typical(value(each).numel()) for each in (*copied, *[node] * bool(more_width and copied)))
        work = typical(value(node).numel()) * typical(depth)
        if work >= max(_SMALL_MATMUL, _WORTH_PADDING * elements) and context.choose("padding", ("on", "off")) == "on":
            with graph.before(node):
                graph.replace(node, _padded(graph, node, more_depth, more_width))


def _missing(size: Any, itemsize: int) -> int:
    return -int(size) % (_ALIGNMENT // itemsize) if is_fixed(size) and size > 1 else 0


def _padded(graph: Graph, node: fx.Node, more_depth: int, more_width: int) -> fx.Node:
    def pad(tensor: fx.Node, *more: int) -> fx.Node:
        """From the last dimension on."""
        amounts = [amount for each in more for amount in (0, each)]
        return graph.once(graph.call(aten.constant_pad_nd.default, tensor, amounts)) if any(more) else tensor

    def pad_bias(bias: fx.Node | None) -> fx.Node | None:
        return pad(bias, more_width) if bias is not None and math.prod(value(bias).shape[-1:]) != 1 else bias

    args: list[Any] = list(node.args)
    if is_call(node, aten.linear):
        args = [pad(args[0], more_depth), pad(args[1], more_depth, more_width), pad_bias(arguments(node)["bias"])]
    else:
        *bias, left, right = args
        args = [*map(pad_bias, bias), pad(left, more_depth), pad(right, more_width, more_depth)]
    result = graph.call(node.target, *args, **({} if is_call(node, aten.linear) else node.kwargs))
    return graph.call(aten.slice.Tensor, result, -1, 0, value(node).shape[-1]) if more_width else result


def widen_on_cpu(graph: Graph, context: Context) -> None:
    """Without instructions for 16-bit types, a CPU's libraries are several times faster in fp32.

    Weights are widened once, so they are held twice. A matmul of few rows waits for memory, and stays narrow.
    """
    for node in graph.find(*MATMULS, *CONVOLUTIONS, aten.scaled_dot_product_attention):
        dtype = value(node).dtype
        if context.target.is_gpu or dtype not in (torch.bfloat16, torch.float16) or graph.is_weight(node):
            continue
        rows = typical(value(node).numel()) // max(typical(math.prod(value(node).shape[-1:])), 1)
        if is_call(node, aten.scaled_dot_product_attention):
            rows = typical(value(node).shape[-2])
        is_native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        options = ("16 bits", "fp32") if is_native else ("fp32", "16 bits")
        if rows < _FEW_ROWS or storages(node) & graph.written_storages():
            continue
        if context.choose("library type", options) == "fp32":
            with graph.before(node):
                narrow = [each for each in node.all_input_nodes if getattr(value(each), "dtype", None) == dtype]
                wide = {each: graph.once(graph.call(aten.to.dtype, each, torch.float32)) for each in narrow}
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each, wide=wide: wide.get(each, each))
                graph.replace(node, graph.call(aten.to.dtype, graph.call(node.target, *args, **kwargs), dtype))
    if "library type" in context.offered:
        simplify(graph)  # projections share their input


def choose_linears_on_cpu(graph: Graph, context: Context) -> None:
    """PyTorch gives fp32 matmuls to its BLAS. On AMD's processors that runs at less than half of oneDNN's rate."""
    if context.target.is_gpu or not torch.backends.mkldnn.is_available():
        return
    for node in graph.find(aten.linear):
        source, weight, bias = (arguments(node)[name] for name in ("input", "weight", "bias"))
        given = [value(each) for each in (source, weight, bias) if each is not None]
        is_plain = all(each.dtype == torch.float32 and each.is_contiguous() for each in given)
        if not is_plain or [each.dim() for each in given[1:]] not in ([2], [2, 1]) or graph.is_weight(node):
            continue
        rows = typical(math.prod(value(source).shape[:-1]))
        is_large = max(rows, _FEW_ROWS) * typical(value(weight).numel()) >= _WORTH_ONEDNN  # few rows wait for memory
        is_whole = smallest(value(node).numel()) > 0 and (bias is None or len(value(bias)) == len(value(weight)))
        if is_large and is_whole and context.choose("linear layers", ("oneDNN", "BLAS")) == "oneDNN":
            with graph.before(node):
                call = torch.ops.mkldnn._linear_pointwise.default
                graph.replace(node, graph.call(call, source, weight, bias, "none", [], ""))


def choose_attention(graph: Graph, context: Context) -> None:
    """Writes attention as one backend's own call, so that each can be timed, and that all layers share their mask."""
    calls = list(graph.find(aten.scaled_dot_product_attention))
    if not calls:
        return
    names = ["", *_BACKENDS] if graph.device.type == "cuda" else [""]
    usable = dict.fromkeys(filter(None, (_expand(graph, calls[0], name, for_good=False) for name in names)))
    # On every card that has flash attention, the efficient kernel is the slower.
    options = [name for name in usable if name != "efficient" or "flash" not in usable]
    if options:
        chosen = context.choose("library attention", options)
        for node in calls:
            _expand(graph, node, chosen, for_good=True)
        simplify(graph)


def _expand(graph: Graph, node: fx.Node, preferred: str, *, for_good: bool) -> str:
    """Tries the calls that PyTorch itself would make. Names their backend, if it is fused and serves every size."""
    recorder, previous = Recorder(graph, {}), node.prev
    for each in node.all_input_nodes:
        recorder.adopt(each)
    order = [_BACKENDS[preferred], *_BACKENDS.values(), SDPBackend.MATH] if preferred else []
    with (
        sdpa_kernel(list(dict.fromkeys(order)), set_priority=True) if order else nullcontext(),
        graph.before(node),
        graph.sizes.noting() as guards,
        graph.fake_mode,
        torch.no_grad(),
        recorder,
    ):
        result = node.target.decompose(*value(node.args), **value(node.kwargs))
    added = []
    while (previous := previous.next) is not node:
        added.append(previous)
    backend = next((name for call, name in _BACKEND_CALLS.items() if any(is_call(each, call) for each in added)), "")
    # cuDNN declines some calls of length 1.
    lengths = [each.shape[-2] for each in value(node.args[:2])]
    meets_one = backend == "cudnn" and any(not is_fixed(size) and smallest(size) == 1 for size in lengths)
    if meets_one or not all(map(general_answer, guards)) or any(map(written_by, added)):
        backend = ""
    if backend and for_good:
        graph.replace(node, recorder.nodes_of(result))
    graph.remove(*added)
    return backend

"""Stands in for a GPU that is not there, so that seeds can be planned for it. It needs a CUDA build of PyTorch.

Tensors are fake anyway. What asks the card itself is answered from the target table, or as that card most likely would.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch.nn.attention import SDPBackend
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import DriverConfig

from kopt.errors import InputError
from kopt.records.target import Target

aten = torch.ops.aten

DEVICE = torch.device("cuda", 0)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextmanager
def absent_gpu(target: Target, units: int) -> Iterator[torch.device]:
    if not torch.backends.cuda.is_built():
        raise InputError("planning for a GPU needs a CUDA build of PyTorch, though no GPU")
    major, minor = divmod(int(target.arch.removeprefix("sm_")), 10)
    properties = SimpleNamespace(
        name=target.generation,
        major=major,
        minor=minor,
        multi_processor_count=units,
        regs_per_multiprocessor=target.registers,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        shared_memory_per_block_optin=target.shared_bytes,
        L2_cache_size=target.l2_bytes,
        total_memory=80 * 2**30,
    )
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 10 * major + minor, 32),
    )
    answers = {
        "get_device_properties": lambda device=None: properties,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda including_emulation=True: "bfloat16" in target.matrix_types,
        "device": lambda device: nullcontext(),
    }
    with ExitStack() as stack:
        for owner in (torch.cuda, CudaInterface):
            for name, answer in answers.items():
                stack.enter_context(mock.patch.object(owner, name, answer))
        stack.enter_context(mock.patch.object(DriverConfig, "active", driver))
        stack.enter_context(mock.patch("torch._inductor.scheduler.has_triton", lambda: True))
        stack.enter_context(config.patch(joint_graph_constant_folding=False))  # it computes on the device
        attention = aten.scaled_dot_product_attention.default
        stack.enter_context(mock.patch.dict(attention.py_kernels, {_COMPOSITE: _attention}))
        stack.callback(attention._dispatch_cache.clear)
        attention._dispatch_cache.clear()
        yield DEVICE


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """With no card to ask, PyTorch would always write attention out."""
    tensors, is_half = (query, key, value), query.itemsize == 2
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device))
    is_fusable = query.dim() == 4 and query.itemsize <= 4 and all(each.shape[-1] % 8 == 0 for each in tensors)
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order() if is_fusable else ()):
        if backend == SDPBackend.CUDNN_ATTENTION and is_half:
            return aten._scaled_dot_product_cudnn_attention(*tensors, attn_mask, False, 0.0, is_causal, scale=scale)[0]
        if backend == SDPBackend.FLASH_ATTENTION and is_half and attn_mask is None:
            return aten._scaled_dot_product_flash_attention(*tensors, 0.0, is_causal, scale=scale)[0]
        if backend == SDPBackend.EFFICIENT_ATTENTION and query.shape[1] == key.shape[1]:
            bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
            return aten._scaled_dot_product_efficient_attention(*tensors, bias, False, 0.0, is_causal, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(*tensors, attn_mask, 0.0, is_causal, **options)[0]

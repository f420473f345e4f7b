"""Lets host code that is written for a GPU run in a process that has none, on fake tensors."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel

from kopt.records import Device
from kopt.records.target import target_of


class _Inert:
    """A stream, an event, a graph or a guard, whose methods do nothing. What a graph would record simply runs."""

    cuda_stream = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None

    def __enter__(self) -> _Inert:
        return self

    def __exit__(self, *_: Any) -> None:
        pass


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """The real one asks the device which backend to take. Those lay the result out as the query is."""
    if query.shape[-1] == value.shape[-1]:
        return torch.empty_like(query)
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def pretend_gpu(device: Device) -> None:
    """For the rest of the process: answer what host code commonly asks of a GPU, and make Triton compile for it."""
    from triton.backends.nvidia.driver import CudaDriver

    major, minor = divmod(int(device.arch.removeprefix("sm_")), 10)
    target = target_of(device.arch)
    properties = SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        multi_processor_count=device.units,
        total_memory=device.memory_bytes,
        L2_cache_size=device.cache_bytes,
        regs_per_multiprocessor=target.registers,
        max_threads_per_multi_processor=2048,
        shared_memory_per_multiprocessor=target.shared_bytes + 1024,
        shared_memory_per_block_optin=target.shared_bytes,
        warp_size=32,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": device.name,
        "is_bf16_supported": "bfloat16" in target.matrix_types,
        "current_device": 0,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Inert()),
        **dict.fromkeys(("synchronize", "set_device", "set_stream", "_lazy_init", "graph_pool_handle")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    # These stay classes, as libraries name them in annotations such as `Stream | None`.
    for name in ("Stream", "Event", "CUDAGraph", "graph", "device", "_DeviceGuard"):
        setattr(torch.cuda, name, type(name, (_Inert,), {}))
    torch.nn.functional.scaled_dot_product_attention = _attention
    torch._C._cuda_getCurrentRawStream = lambda _: 0

    # These have no form for fake tensors.
    torch.cudnn_convolution_relu = torch.conv2d
    torch.cudnn_convolution_add_relu = lambda x, weight, residual, alpha, *others: torch.conv2d(x, weight, *others)

    driver = CudaDriver()
    driver.get_current_stream = lambda _=None: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 10 * major + minor, 32)
    driver.utils.get_device_properties = lambda _: {
        "max_shared_mem": target.shared_bytes,
        "max_num_regs": target.registers,
        "multiprocessor_count": device.units,
        "warpSize": 32,
    }
    triton.runtime.driver.set_active(driver)

    def no_handles(kernel: Any) -> None:
        kernel.n_regs, kernel.n_spills = 64, 0

    CompiledKernel._init_handles = no_handles

"""A small piece of memory shared by a referee and its runners. Tensors of any size pass through it in parts.

It is an allocation of its own, handed over as a file descriptor, so a runner can reach nothing else of the referee's.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kopt.judge.task.values import synchronize

_GRANULE = 2 * 2**20
_ALIGNMENT = 64
_LARGEST = {"cuda": 256 * 2**20, "cpu": 16 * 2**20}


class Part(NamedTuple):
    """Elements `start:stop` of tensor number `tensor`, and where they lie in the buffer."""

    tensor: int
    start: int
    stop: int
    view: Tensor


@dataclass
class SharedBuffer:
    descriptor: int
    memory: Tensor
    device: torch.device

    @classmethod
    def create(cls, device: torch.device, wanted_bytes: int) -> SharedBuffer:
        size = min(_LARGEST[device.type], (wanted_bytes // _GRANULE + 2) * _GRANULE)
        if device.type == "cuda":
            try:
                return cls.attach(device, _export_gpu_memory(size), size, on_gpu=True)
            except OSError:  # some drivers cannot share memory; the way through the host is slower but always open
                pass
        descriptor = os.memfd_create("kopt-buffer")
        os.ftruncate(descriptor, size)
        return cls.attach(device, descriptor, size, on_gpu=False)

    @classmethod
    def attach(cls, device: torch.device, descriptor: int, size: int, *, on_gpu: bool) -> SharedBuffer:
        if on_gpu:
            return cls(descriptor, _map_gpu_memory(descriptor, size), device)
        return cls(descriptor, torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8), device)

    def fills(self, tensors: Sequence[tuple[int, torch.dtype]]) -> Iterator[list[Part]]:
        """How tensors of these lengths and types are cut up. Both sides work it out for themselves."""
        parts: list[Part] = []
        used = 0
        for index, (length, dtype) in enumerate(tensors):
            start = 0
            while start < length:
                if used >= len(self.memory):
                    yield parts
                    parts, used = [], 0
                count = min(length - start, (len(self.memory) - used) // dtype.itemsize)
                size = count * dtype.itemsize
                parts.append(Part(index, start, start + count, self.memory[used : used + size].view(dtype)))
                start += count
                used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if parts:
            yield parts

    def write(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put flat tensors through the buffer. Yields each time that it is full, for the other side to empty it."""
        for parts in self.fills([(len(tensor), tensor.dtype) for tensor in tensors]):
            for part in parts:
                part.view.copy_(tensors[part.tensor][part.start : part.stop])
            synchronize(self.device)
            yield


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("kind", ctypes.c_int),
        ("handle_types", ctypes.c_int),
        ("location_kind", ctypes.c_int),
        ("location", ctypes.c_int),
        ("buffers_only", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_PINNED = _FILE_DESCRIPTOR = _ON_DEVICE = 1
_READ_WRITE = 3
_ZERO = ctypes.c_uint64(0)


def _driver(function: str, *arguments: Any) -> None:
    torch.cuda.synchronize()  # makes torch's context the current one
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}" + (": out of memory" if status == 2 else ""))


def _export_gpu_memory(size: int) -> int:
    handle, descriptor = ctypes.c_uint64(), ctypes.c_int()
    properties = _Properties(_PINNED, _FILE_DESCRIPTOR, _ON_DEVICE, torch.cuda.current_device())
    _driver("cuMemCreate", ctypes.byref(handle), ctypes.c_size_t(size), ctypes.byref(properties), _ZERO)
    _driver("cuMemExportToShareableHandle", ctypes.byref(descriptor), handle, _FILE_DESCRIPTOR, _ZERO)
    return descriptor.value


def _map_gpu_memory(descriptor: int, size: int) -> Tensor:
    handle, pointer, length = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_size_t(size)
    access = (ctypes.c_int * 3)(_ON_DEVICE, torch.cuda.current_device(), _READ_WRITE)
    _driver("cuMemImportFromShareableHandle", ctypes.byref(handle), ctypes.c_void_p(descriptor), _FILE_DESCRIPTOR)
    _driver("cuMemAddressReserve", ctypes.byref(pointer), length, _ZERO, _ZERO, _ZERO)
    _driver("cuMemMap", pointer, length, _ZERO, handle, _ZERO)
    _driver("cuMemSetAccess", pointer, length, access, ctypes.c_size_t(1))
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

"""The NVIDIA GPUs that CUDA will show, numbered as it numbers them. NVML reads them without making a context."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

from kopt.errors import InputError
from kopt.hw import cgroups
from kopt.hw.cuda_probe import ask_cuda


class NoDriver(Exception):
    """There may well be no GPU. The message is empty unless some of a driver is installed."""


@dataclass(frozen=True)
class Gpu:
    uuid: str = ""
    name: str = ""
    arch: str = ""
    selector: str = ""  # the value of CUDA_VISIBLE_DEVICES that shows it alone
    handle: Any = None  # NVML's: of the MIG instance, where the GPU is split
    fault: str = ""  # why it cannot be read


def visible_gpus() -> list[Gpu]:
    """Raises `NoDriver`, or `InputError` for a driver that is there and fails."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None and listed.strip() in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        present = [_read(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise NoDriver from None
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:  # as on a cluster's nodes that have no GPU
            raise NoDriver(f"an NVIDIA driver is installed, but NVML says: {error}") from None
        is_mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        cure = "The driver was updated while it ran: reboot" if is_mismatch else "See what `nvidia-smi` says"
        raise InputError(f"the NVIDIA driver fails: {error}. {cure}, or pass --device cpu") from None
    if len({gpu.name for gpu in present if not gpu.fault}) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return _fastest_first(present, listed)
    return _select(present, listed)


def free_memory(gpu: Gpu) -> int:
    """0 where it cannot be known, so that tasks run one at a time."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(gpu.handle).free)
    except pynvml.NVMLError as error:
        # A GPU that shares the host's memory has no figure of its own.
        return cgroups.available_memory() if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else 0


def newest_cuda(wanted_major: int) -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    version = pynvml.nvmlSystemGetCudaDriverVersion()
    if version // 1000 < wanted_major and (view := ask_cuda()):  # a compatibility package is more than NVML sees
        version = view.version
    return version // 1000, version % 1000 // 10


def _read(index: int) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        arch = "sm_{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    except pynvml.NVMLError as error:
        return Gpu(fault=str(error))
    # CUDA shows one MIG instance at most, the first.
    instance = next(iter(_instances(handle)), handle)
    return Gpu(uuid, name, arch, uuid if instance is handle else pynvml.nvmlDeviceGetUUID(instance), instance)


def _instances(handle: Any) -> list[Any]:
    found = []
    with suppress(pynvml.NVMLError):  # it has no MIG
        if pynvml.nvmlDeviceGetMigMode(handle)[0]:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError):  # an empty place, or another container's
                    found.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return found


def _select(present: Sequence[Gpu], listed: str | None) -> list[Gpu]:
    """As in CUDA, the list ends at the first entry that names no GPU."""
    if listed is None:
        return list(present)
    visible = []
    for entry in map(str.strip, listed.split(",")):
        matches = (gpu for index, gpu in enumerate(present) if entry == str(index) or _has_uuid(gpu, entry))
        if (gpu := _instance_named(entry) if entry.startswith("MIG-") else next(matches, None)) is None:
            break
        visible.append(gpu)
    return visible


def _has_uuid(gpu: Gpu, prefix: str) -> bool:
    return bool(prefix) and gpu.uuid.startswith(prefix)


def _instance_named(uuid: str) -> Gpu:
    try:
        instance = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        whole = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)
        arch = "sm_{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(whole))
        return Gpu(pynvml.nvmlDeviceGetUUID(whole), pynvml.nvmlDeviceGetName(instance), arch, uuid, instance)
    except pynvml.NVMLError as error:
        return Gpu(fault=f"{uuid}: {error}")


def _fastest_first(present: Sequence[Gpu], listed: str | None) -> list[Gpu]:
    """NVML goes by the bus, and CUDA by its own guess at speed, which only it can tell for certain."""
    if "MIG-" not in (listed or "") and (order := _cuda_order(listed)) is not None:
        return [gpu for uuid in order for gpu in present if gpu.uuid.endswith(uuid)]
    return _select(sorted(present, key=lambda gpu: -int(gpu.arch.removeprefix("sm_") or 0)), listed)


@cache
def _cuda_order(listed: str | None) -> list[str] | None:
    """The probe inherits `listed`, and takes a second or so."""
    view = ask_cuda()
    return view.uuids if view else None

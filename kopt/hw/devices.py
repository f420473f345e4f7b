"""Finds the devices that a run may use, without loading torch or touching CUDA."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from kopt.errors import InputError
from kopt.records import Device


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def siblings_of(core: int) -> set[int]:
    """The hardware threads that share a physical core with this one, itself included."""
    try:
        listed = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
    except OSError:
        return {core}
    ranges = [[int(end) for end in part.split("-")] for part in listed.split(",")]
    return {sibling for ends in ranges for sibling in range(ends[0], ends[-1] + 1)}


def discover(wanted: Sequence[str] = ("auto",), threads: int | None = None) -> list[Device]:
    """The devices that `--device` names: GPUs of one model, or the CPU."""
    names = [part.strip().lower() for name in wanted for part in name.split(",")] or ["auto"]
    for name in names:
        if not re.fullmatch(r"auto|cpu|cuda|(cuda:)?\d+", name):
            raise InputError(f"--device {name} is unknown; use auto, cpu, cuda, cuda:N or N")
    if "cpu" in names:
        if set(names) != {"cpu"}:
            raise InputError("--device cpu cannot be mixed with a GPU: a campaign tunes for one kind of device")
        return [_cpu(threads)]
    gpus = _gpus() if _torch_has_cuda() else []
    if set(names) == {"auto"}:
        return [gpu for gpu in gpus if gpu.name == gpus[0].name] or [_cpu(threads)]
    if not gpus:
        cause = "no NVIDIA GPU is visible" if _torch_has_cuda() else "the installed torch is built without CUDA"
        raise InputError(f"--device {names[0]} is missing: {cause}. Use --device cpu, or see `kopt doctor`")
    chosen: dict[int, Device] = {}
    for name in names:
        index = name.removeprefix("cuda:")
        if index.isdigit() and int(index) >= len(gpus):
            raise InputError(f"--device {name} is missing: {len(gpus)} GPU(s) are visible, numbered from 0")
        chosen |= {gpu.index: gpu for gpu in ([gpus[int(index)]] if index.isdigit() else gpus)}
    if len(models := {gpu.name for gpu in chosen.values()}) > 1:
        raise InputError(f"the GPUs differ ({', '.join(sorted(models))}); choose those of one model with --device N")
    return list(chosen.values())


def cuda_selector(device: Device) -> str:
    """The value of CUDA_VISIBLE_DEVICES that shows a worker this device alone."""
    return _visible()[device.index][0] if device.kind == "cuda" else ""


def free_memory(device: Device) -> int:
    if device.kind == "cuda":
        import pynvml

        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(_visible()[device.index][1]).free)
        except pynvml.NVMLError:  # a GPU that shares the host's memory has no figure of its own
            pass
    return min(psutil.virtual_memory().available, _container_limit())


def _container_limit() -> int:
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return psutil.virtual_memory().total


def _cpu(threads: int | None) -> Device:
    cores = len(allowed_cores())
    if threads is not None and not 1 <= threads <= cores:
        raise InputError(f"--threads {threads} is out of range: this process may use {cores} core(s)")
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    device = Device("cpu", model[1].strip() if model else platform.machine(), units=threads or cores)
    return replace(device, memory_bytes=psutil.virtual_memory().total)


def _torch_has_cuda() -> bool:
    try:
        return Path(str(metadata.distribution("torch").locate_file("torch/lib/libtorch_cuda.so"))).exists()
    except metadata.PackageNotFoundError:
        return False


def _gpus() -> list[Device]:
    import pynvml

    return [Device("cuda", pynvml.nvmlDeviceGetName(handle), index) for index, (_, handle) in enumerate(_visible())]


def _visible() -> list[tuple[str, Any]]:
    """Each visible GPU's selector and NVML handle. As in CUDA, the list ends at the first entry that names none."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        present = [(pynvml.nvmlDeviceGetUUID(handle), handle) for handle in handles]
    except pynvml.NVMLError:
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    visible = []
    for entry in map(str.strip, listed.split(",")):
        matches = [
            gpu for index, gpu in enumerate(present) if entry == str(index) or (entry and gpu[0].startswith(entry))
        ]
        if entry.startswith("MIG-"):
            matches = [(entry, pynvml.nvmlDeviceGetHandleByUUID(entry))]
        if not matches:
            break
        visible.append(matches[0])
    return visible

"""Finds the cores and the devices that a run may use, without loading torch or touching CUDA."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import psutil

from kopt.errors import InputError
from kopt.hw import cgroups, installation, nvidia
from kopt.records import Device

Notify = Callable[[str], None]
_LOAD_SAMPLE_S = 0.1


def allowed_cores() -> list[int]:
    """Under a CPU quota, only as many as it pays for: more would be throttled, and so would every timing."""
    cores = tuple(sorted(os.sched_getaffinity(0)))
    quota = cgroups.cpu_quota()
    return list(cores) if quota >= len(cores) else _idlest(cores, max(1, int(quota)))


@cache
def _idlest(cores: tuple[int, ...], count: int) -> list[int]:
    """Other containers share these cores. Separate physical cores come before the two halves of one."""
    load = dict(enumerate(psutil.cpu_percent(_LOAD_SAMPLE_S, percpu=True)))

    def rank(core: int) -> tuple[int, float]:
        siblings = siblings_of(core)
        return sum(other < core and other in cores for other in siblings), sum(load.get(each, 0) for each in siblings)

    return sorted(sorted(cores, key=rank)[:count])


def siblings_of(core: int) -> set[int]:
    """The hardware threads that share a physical core with this one, itself included."""
    try:
        listed = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
    except OSError:
        return {core}
    ranges = [[int(end) for end in part.split("-")] for part in listed.split(",")]
    return {sibling for ends in ranges for sibling in range(ends[0], ends[-1] + 1)}


def discover(
    wanted: Sequence[str] = ("auto",), threads: int | None = None, notify: Notify = lambda text: None
) -> list[Device]:
    """The devices that `--device` names: GPUs of one model, or the CPU. `notify` hears what the user should know."""
    names = [part.strip().lower() for name in wanted for part in name.split(",")] or ["auto"]
    for name in names:
        if not re.fullmatch(r"auto|cpu|cuda|(cuda:)?\d+", name):
            raise InputError(f"--device {name} is unknown; use auto, cpu, cuda, cuda:N or N")
    if "cpu" in names:
        if set(names) != {"cpu"}:
            raise InputError("--device cpu cannot be mixed with a GPU: a campaign tunes for one kind of device")
        return [_cpu(threads, notify)]

    gpus, obstacle = _usable_gpus()
    if not gpus:
        if set(names) != {"auto"}:
            cause = obstacle or "no NVIDIA GPU is visible"
            if not obstacle and not installation.torch_build().cuda:
                cause = "the installed torch is built without CUDA"
            raise InputError(f"--device {names[0]} is missing: {cause}. Use --device cpu, or see `kopt doctor`")
        if obstacle:
            notify(f"This runs on the CPU: {obstacle}. Pass --device cpu if that is what you want.")
        return [_cpu(threads, notify)]

    chosen = _choose(names, gpus, notify)
    first = next(iter(chosen.values()))
    installation.require_usable(first)
    if caution := installation.caution_about(first):
        notify(caution)
    return [Device("cuda", gpu.name, index) for index, gpu in chosen.items()]


def cuda_selector(device: Device) -> str:
    """The value of CUDA_VISIBLE_DEVICES that shows a worker this device alone."""
    return nvidia.visible_gpus()[device.index].selector if device.kind == "cuda" else ""


def free_memory(device: Device) -> int:
    if device.kind == "cuda":
        return nvidia.free_memory(nvidia.visible_gpus()[device.index])
    return cgroups.available_memory()


def _usable_gpus() -> tuple[list[nvidia.Gpu], str]:
    """Where there are none, also what keeps from use a GPU that may be there."""
    build = installation.torch_build()
    if build.hip:
        return [], "the installed torch is built for ROCm, and kopt supports only NVIDIA's GPUs"
    try:
        gpus = nvidia.visible_gpus()
    except nvidia.NoDriver as cause:
        return [], str(cause) if build.cuda else ""
    except InputError:
        if build.cuda:
            raise
        gpus = []
    if gpus and not build.cuda:
        return [], "there is an NVIDIA GPU, but the installed torch is built without CUDA"
    return gpus, ""


def _choose(names: Sequence[str], gpus: Sequence[nvidia.Gpu], notify: Notify) -> dict[int, nvidia.Gpu]:
    def fault_of(index: int) -> str:
        return f"cuda:{index} cannot be used: {gpus[index].fault}. See what `nvidia-smi` says"

    indexes: list[int] = []
    for name in names:
        if not (number := name.removeprefix("cuda:")).isdigit():
            indexes += [index for index, gpu in enumerate(gpus) if not gpu.fault] or [0]
        elif int(number) < len(gpus):
            indexes.append(int(number))
        else:
            raise InputError(f"--device {name} is missing: {len(gpus)} GPU(s) are visible, numbered from 0")
    if lost := [index for index in indexes if gpus[index].fault]:
        raise InputError(f"{fault_of(lost[0])}, or choose another --device")
    if {"auto", "cuda"} & set(names):
        for index in (index for index, gpu in enumerate(gpus) if gpu.fault):
            notify(f"{fault_of(index)}.")
    if set(names) == {"auto"}:
        indexes = [index for index in indexes if gpus[index].name == gpus[indexes[0]].name]
    if len(kinds := {gpus[index].name for index in indexes}) > 1:
        raise InputError(f"the GPUs differ ({', '.join(sorted(kinds))}); choose those of one model with --device N")
    return {index: gpus[index] for index in indexes}


def _cpu(threads: int | None, notify: Notify) -> Device:
    cores = len(allowed_cores())
    if threads is not None and not 1 <= threads <= cores:
        quota = " under its CPU quota" if cores < len(os.sched_getaffinity(0)) else ""
        raise InputError(f"--threads {threads} is out of range: this process may use {cores} core(s){quota}")
    if cure := installation.cure_for_headers():
        notify(f"torch.compile needs Python's headers, so there will be no compiled baseline or seed. {cure}.")
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = model[1].strip() if model else platform.machine()
    return Device("cpu", name, units=threads or cores, memory_bytes=cgroups.total_memory())

"""Tries out, inside a confined worker, what a run will need."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from kopt.hw.checks import Check
from kopt.hw.worker.messages import Diagnosis, Spawn
from kopt.hw.worker.sandbox import Containment
from kopt.judge.reference import survey

_NAMESPACE_REMEDY = (
    "allow unprivileged user namespaces (sysctl kernel.apparmor_restrict_unprivileged_userns=0, or "
    "user.max_user_namespaces), or run kopt in a container that has no secrets and no network"
)


@triton.jit
def _double(values, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, BLOCK)
    tl.store(values + offsets, 2 * tl.load(values + offsets))


def diagnose(spawn: Spawn, containment: Containment) -> Diagnosis:
    versions = Check("libraries", True, f"torch {torch.__version__}, Triton {triton.__version__}")
    return Diagnosis((versions, _try_a_kernel(spawn), *_containment(containment)))


def _try_a_kernel(spawn: Spawn) -> Check:
    name = "cpu" if spawn.device.kind == "cpu" else f"cuda:{spawn.device.index}"
    try:
        values = torch.ones(16, device=spawn.device.kind)
        _double[(1,)](values, BLOCK=16)
        device = survey.describe(spawn.device)
        if values.sum().item() != 32:
            raise RuntimeError("a test kernel gave a wrong result")
    except Exception as error:
        remedy = "install a C compiler (gcc or clang) and Python's headers; for a GPU, a driver as new as torch's CUDA"
        return Check(name, False, f"{type(error).__name__}: {error}"[:500], remedy)
    units = f"{device.units} {'threads' if device.kind == 'cpu' else 'multiprocessors'}"
    return Check(name, True, f"{device.name} ({device.arch}, {units}) runs Triton kernels through {device.backend}")


def _containment(containment: Containment) -> list[Check]:
    spaces, landlock = containment.namespaces, containment.landlock
    network = "no network" if spaces else "no TCP, but UDP is open" if landlock >= 4 else "the network is open"
    files = "writes only to scratch folders" if spaces or landlock else "can write wherever you can"
    secrets = "no keys in the environment, " + (
        "no access to the engine's, and common credential files are hidden"
        if spaces
        else "no access to the engine's, but your files are readable"
        if landlock
        else "but your files are readable, and as root the engine's environment too"
    )
    signals = "cannot signal other processes" if landlock >= 6 else "can signal your other processes"
    return [
        Check("candidates: network", spaces, network, "" if spaces else _NAMESPACE_REMEDY),
        Check("candidates: files", bool(spaces or landlock), files, "" if spaces or landlock else _NAMESPACE_REMEDY),
        Check("candidates: secrets", spaces, secrets, "" if spaces else _NAMESPACE_REMEDY),
        Check("candidates: processes", landlock >= 6, signals, "" if landlock >= 6 else "use Linux 6.12 with Landlock"),
    ]

"""Asks the CUDA driver what NVML cannot tell. It runs as a script: a process that has started CUDA cannot be forked."""

import ctypes
import json
import subprocess
import sys
import uuid
from typing import NamedTuple

_LIMIT_S = 60


class CudaView(NamedTuple):
    version: int  # the newest CUDA that the driver runs, as in 12060
    uuids: list[str]  # of the visible GPUs, as CUDA numbers them, without "GPU-"


def ask_cuda() -> CudaView | None:
    """None if the driver does not start."""
    try:
        command = [sys.executable, "-I", "-S", __file__]
        return CudaView(*json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_LIMIT_S)))
    except subprocess.SubprocessError:
        return None


def _look() -> CudaView:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with code {code}")

    version, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    identity = ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDriverGetVersion", ctypes.byref(version))
    call("cuDeviceGetCount", ctypes.byref(count))
    uuids = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetUuid", identity, device)  # of the whole GPU, also for a MIG instance
        uuids.append(str(uuid.UUID(bytes=identity.raw)))
    return CudaView(version.value, uuids)


if __name__ == "__main__":
    print(json.dumps(_look()))

"""Whether what is installed can drive a device, and the cure where it cannot. It loads neither torch nor CUDA."""

from __future__ import annotations

import os
import runpy
import shutil
import sys
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from kopt.errors import InputError
from kopt.hw import nvidia
from kopt.records.target import target_of

_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_DROPPED_BY_CUDA_13 = 75  # everything below this capability


class TorchBuild(NamedTuple):
    release: str
    cuda: str | None
    hip: str | None


@cache
def torch_build() -> TorchBuild:
    facts = runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py")))
    return TorchBuild(facts["__version__"].partition("+")[0], facts["cuda"], facts["hip"])


def require_usable(gpu: nvidia.Gpu) -> None:
    build = torch_build()
    major = int(str(build.cuda).partition(".")[0])
    older_torch = (
        "install torch's CUDA 12.6 build: "
        f"pip install --force-reinstall torch=={build.release} --index-url https://download.pytorch.org/whl/cu126"
    )
    if major >= 13 and int(gpu.arch.removeprefix("sm_")) < _DROPPED_BY_CUDA_13:
        raise InputError(
            f"torch is built for CUDA {build.cuda}, which has dropped the {gpu.name}. To use it, {older_torch}"
        )
    if (driver := nvidia.newest_cuda(major))[0] < major:
        wanted = f"to {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else f"for CUDA {major}"
        raise InputError(
            f"the NVIDIA driver runs CUDA up to {driver[0]}.{driver[1]}, and torch is built for CUDA {build.cuda}. "
            f"Update the driver {wanted}{f', or {older_torch}' if driver[0] >= 12 else ''}"
        )
    # Triton builds its launcher as a Python extension.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise InputError("Triton needs a C compiler to launch kernels on a GPU. Install gcc or clang, or set CC")
    if cure := cure_for_headers():
        raise InputError(f"Triton needs Python's headers to launch kernels on a GPU. {cure}")


def caution_about(gpu: nvidia.Gpu) -> str:
    if target_of(gpu.arch).is_supported:
        return ""
    return (
        f"The {gpu.name} is {gpu.arch}, and Triton supports sm_80 or later. Kernels may fail to compile, and their "
        "matmuls get no tensor cores. For those, use an Ampere GPU or a newer one, such as an A10, an L4 or an RTX 30."
    )


def cure_for_headers() -> str:
    """Empty where Python.h is installed."""
    include = sysconfig.get_path("include", "posix_prefix")
    folders = [include, *os.environ.get("CPATH", "").split(os.pathsep)]
    if any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return ""
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return f"{include} has no Python.h: install {python}-dev (Debian, Ubuntu) or {python}-devel (Fedora, RHEL)"

"""What workers inherit from the engine, and what candidate code must not see."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

import kopt

# A list of what is let through, because a secret can be under any name.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TZ|TMPDIR|CC|CXX|CPATH|LIBRARY_PATH|VIRTUAL_ENV|CONDA_PREFIX|XDG_CACHE_HOME|HF_HOME"
    r"|(LC_|LD_|PYTHON|CUDA|CUBLAS|CUDNN|NVIDIA_|TRITON_|TORCH|PYTORCH_|ATEN_|MKL_|ONEDNN_|OPENBLAS_|KOPT_CPU).*"
)
_NEVER = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL).*|TRITON_INTERPRET|CUDA_LAUNCH_BLOCKING|PYTHONINSPECT")

_SECRETS_AT_HOME = (
    *(".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".config", ".netrc", ".pypirc", ".npmrc", ".env"),
    *(".git-credentials", ".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".bash_history", ".zsh_history"),
    ".cache/huggingface/token",
)
_SECRETS_HERE = (".env", ".envrc", "kopt.toml")
_SOCKETS_AND_SECRETS = ("/run/user", "/run/secrets", "/run/docker.sock", "/run/containerd", "/run/podman", "/run/dbus")


def worker_environment() -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name) and not _NEVER.fullmatch(name)
    }
    inherited_path = [os.path.abspath(entry) for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    home_of_kopt = str(Path(kopt.__file__).parents[1])
    # An installed kopt is found anyway, and its folder must not move ahead of the standard library.
    path = inherited_path if home_of_kopt.endswith("-packages") else [*inherited_path, home_of_kopt]
    return environment | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # a parent that has touched CUDA cannot be forked
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the pool is what runs in parallel
        "OPENBLAS_NUM_THREADS": "1",
        "GOMP_SPINCOUNT": "30000",  # idle threads stop spinning within a millisecond, before the other side's turn
        # Freed memory is kept, or timings would measure each process's luck with page faults.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(2**30),
    }


def hidden_paths() -> list[str]:
    paths = [*(Path.home() / name for name in _SECRETS_AT_HOME), *(Path.cwd() / name for name in _SECRETS_HERE)]
    present = [path for path in (*paths, *map(Path, _SOCKETS_AND_SECRETS)) if os.path.exists(path)]
    # Python itself may live under one of these names: a virtual environment is often called .env.
    needed = [Path(os.path.realpath(place)) for place in (sys.prefix, sys.base_prefix, kopt.__file__, *sys.path)]
    return [str(path) for path in present if not any(place.is_relative_to(path.resolve()) for place in needed)]

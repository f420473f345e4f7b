"""Finds the system's C compiler, and builds shared libraries with it."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kopt.errors import InputError
from kopt.hw.cpu.errors import MissingCompiler

PACKAGE = Path(__file__).parent

# Each instruction set, best first, with the processor flags that it needs.
_FEATURES = {
    "avx512": ("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c", "bmi2"),
    "avx2": ("avx2", "fma", "f16c", "bmi2"),
    "portable": (),
}
_VECTOR_BITS = {"avx512": 512, "avx2": 256}
_COMMON_FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-fopenmp-simd", "-Werror=implicit-function-declaration"),
    # Triton's integers wrap, its pointers alias freely, and its floats raise nothing.
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"),
)
_GCC_FLAGS = (
    # Calls to memcpy, and branches around a select's constants, both stand in the vectoriser's way.
    *("-fno-tree-loop-distribute-patterns", "-fno-thread-jumps", "-fno-tree-pre"),
    # Unrolling loops of a few vectors keeps a reduction's partial results in registers.
    *("-fpeel-loops", "--param=max-completely-peel-times=8"),
)
_INSTALL_ADVICE = (
    "Install gcc or clang (Debian and Ubuntu: `apt install gcc`; Fedora: `dnf install gcc`; "
    "conda: `conda install -c conda-forge gcc`), or name one in the CC environment variable."
)


@functools.cache
def _processor_words() -> set[str]:
    try:
        return set(Path("/proc/cpuinfo").read_text().split()) if platform.machine() == "x86_64" else set()
    except OSError:
        return set()


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this processor runs, best first."""
    return tuple(name for name, features in _FEATURES.items() if _processor_words().issuperset(features))


def isa() -> str:
    chosen = os.environ.get("KOPT_CPU_ISA") or supported_isas()[0]
    if chosen not in supported_isas():
        raise InputError(f"KOPT_CPU_ISA is {chosen!r}, but this processor runs {', '.join(supported_isas())}")
    return chosen


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str

    @property
    def fingerprint(self) -> str:
        """Changes with anything but a kernel's own text that could change its library."""
        return hashlib.sha256(repr((self, _own_sources())).encode()).hexdigest()

    def build(self, source: str, *, fuse: bool) -> bytes:
        """`fuse` lets a multiplication and an addition share one rounding."""
        with tempfile.TemporaryDirectory(prefix="kopt-cc-") as folder:
            library = Path(folder, "kernel.so")
            command = [*self.command, f"-ffp-contract={'fast' if fuse else 'off'}", "-I", str(PACKAGE / "runtime")]
            command += ["-pipe", "-x", "c", "-", "-o", str(library), "-lm"]
            done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
            if done.returncode == 0:
                return library.read_bytes()
        if "stdint.h" in done.stderr or "cannot find" in done.stderr:
            raise MissingCompiler(
                f"{self.command[0]} lacks the C library's development files (libc6-dev, glibc-devel)."
            )
        raise RuntimeError(f"{self.command[0]} could not compile a kernel:\n{done.stderr[:4000]}")


def find() -> Toolchain:
    return _find(os.environ.get("CC", ""), os.environ.get("PATH"), isa())


@functools.cache
def _find(requested: str, path: str | None, instruction_set: str) -> Toolchain:
    for name in [requested] if requested.strip() else ["gcc", "clang", "cc"]:
        program, *arguments = shlex.split(name)
        if found := shutil.which(program, path=path):
            break
    else:
        problem = f"CC names {requested!r}, which was not found" if requested else "none was found"
        raise MissingCompiler(f"Triton kernels on the CPU need a C compiler, and {problem}. {_INSTALL_ADVICE}")
    probe = subprocess.run([found, *arguments, "--version"], capture_output=True, text=True, errors="replace")
    if probe.returncode:
        raise MissingCompiler(f"The C compiler {name!r} does not run. {_INSTALL_ADVICE}")
    flags = [*_COMMON_FLAGS, *(f"-m{feature}" for feature in _FEATURES[instruction_set])]
    if instruction_set in _VECTOR_BITS:
        flags.append(f"-mprefer-vector-width={_VECTOR_BITS[instruction_set]}")
    # AMD's processors follow a single pass well by themselves, and lose a tenth of their bandwidth to hints.
    is_amd = "AuthenticAMD" in _processor_words()
    flags.append(f"-DPREFETCH_SINGLE_PASS={int(not is_amd)}")
    # Only theirs multiply a pair of bf16 in the time of one f32.
    has_pairs = is_amd and instruction_set == "avx512" and "avx512_bf16" in _processor_words()
    flags.append(f"-DMULTIPLIES_PAIRS={int(has_pairs)}")
    if "clang" not in probe.stdout:
        flags += _GCC_FLAGS
    return Toolchain((found, *arguments, *flags), f"{probe.stdout} {platform.machine()} {platform.libc_ver()}")


@functools.cache
def _own_sources() -> str:
    files = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

"""A Triton backend for CPUs. After `activate()`, `kernel[grid](...)` and `triton.autotune` work on CPU tensors.

Stock Triton's IR goes through `reader`, `rewrites`, `analysis` and `lowering` to C, which `toolchain` builds against
the headers in `runtime`. `compiler`, `driver` and `launcher` are what Triton calls. Importing this package imports
neither torch nor triton.
"""

from kopt.hw.cpu.errors import MissingCompiler, UnsupportedOp

__all__ = ["MissingCompiler", "UnsupportedOp", "activate", "describe"]


def activate() -> None:
    """Makes Triton run kernels on CPU tensors. GPU kernels keep working, and further calls do nothing."""
    from kopt.hw.cpu import dispatch

    dispatch.install()


def describe() -> tuple[str, str, int]:
    """The backend's name, its instruction set, and how many threads a launch now uses."""
    from kopt.hw.cpu import dispatch, launcher, toolchain

    if dispatch.is_fork():
        return "triton-cpu", toolchain.supported_isas()[0], launcher.thread_count()
    return "kopt-cpu", toolchain.isa(), launcher.thread_count()

"""Packs a launch's arguments into the `Launch` of runtime/launch.h, and calls the kernel's library."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kopt.hw.cpu.errors import BadIndex, UnsupportedOp

_OUT_OF_MEMORY = -1
_HEADER_FORMAT = "QQqqqq"

# Launching is on every kernel's critical path, so each signature gets straight-line code.
_LAUNCH = """
def launch(x, y, z, stream, function, packed_metadata, launch_metadata, on_enter, on_exit, *args):
    if on_enter is not None and getattr(on_enter, "calls", True):
        on_enter(launch_metadata)
    status = function(pack({parallel}, {thread_number}, {threads}, x, y, z, {arguments}))
    if on_exit is not None and getattr(on_exit, "calls", True):
        on_exit(launch_metadata)
    if status:
        raise failure(status)
"""


def make_launcher(source: Any, metadata: Any) -> Callable[..., None]:
    slots = _slots(source, metadata.parameters)
    parallel, thread_number = _openmp()
    threads = metadata.num_cpu_threads or "get_num_threads()"

    def failure(status: int) -> Exception:
        if status == _OUT_OF_MEMORY:
            return MemoryError(f"the blocks of {metadata.name} do not fit in memory")
        message = metadata.assertions[status - 1]
        kind = BadIndex if "index out of" in message else RuntimeError
        return kind(f"device-side assertion failed in {metadata.name}: {message}")

    namespace: dict[str, Any] = {
        "pack": struct.Struct(_HEADER_FORMAT + "".join(code for code, _ in slots)).pack,
        "get_num_threads": torch.get_num_threads,
        "address": _address,
        "Tensor": torch.Tensor,
        "failure": failure,
    }
    text = _LAUNCH.format(
        parallel=parallel,
        thread_number=thread_number,
        threads=threads if parallel else 1,
        arguments=", ".join(expression for _, expression in slots),
    )
    exec(text, namespace)
    return namespace["launch"]


def _address(pointer: Any) -> int:
    if isinstance(pointer, torch.Tensor):
        if not pointer.is_cpu:
            raise ValueError(f"a kernel on the CPU was given a tensor on {pointer.device}")
        return pointer.data_ptr()
    return pointer.data_ptr() if hasattr(pointer, "data_ptr") else pointer or 0


def _leaves(types: Any, constants: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """The type of each run-time argument, with tuples flattened, and the expression that reaches it."""
    for number, kind in enumerate(types):
        here = (*path, number)
        if isinstance(kind, tuple):
            yield from _leaves(kind, constants, here)
        elif kind != "constexpr" and here not in constants:
            yield kind, "args" + "".join(f"[{step}]" for step in here)


def _slots(source: Any, parameters: int) -> list[tuple[str, str]]:
    """A `struct` code and an expression for each parameter of the compiled function."""
    leaves = list(_leaves(source.signature.values(), getattr(source, "constants", {})))
    # Newer releases pass one more flag with each descriptor.
    for flags in (["padding == 'nan'"], ["padding == 'nan'", "round_f32_to_tf32"]):
        slots = [slot for kind, expression in leaves for slot in _expand(kind, expression, flags)]
        if len(slots) == parameters:
            return slots
    raise UnsupportedOp(f"arguments of the types {source.signature}")


def _expand(kind: str, expression: str, descriptor_flags: list[str]) -> list[tuple[str, str]]:
    if kind.startswith("*"):
        usual = f"{expression}.data_ptr() if type({expression}) is Tensor and {expression}.is_cpu"
        return [("Q", f"{usual} else address({expression})")]
    if descriptor := re.match(r"tensordesc<[^[]*\[([^]]*)\]", kind):
        axes = range(descriptor[1].count(",") + 1)
        layout = [f"{field}[{axis}]" for field in ("shape", "strides") for axis in axes]
        fields = [("q", f"{expression}.{field}") for field in (*layout, *descriptor_flags, *layout)]
        return [("Q", f"address({expression}.base)"), *fields]
    return [("d" if kind.startswith(("f", "bf")) else "Q" if kind == "u64" else "q", expression)]


@functools.cache
def _openmp() -> tuple[int, int]:
    """Two entry points of the OpenMP runtime that PyTorch has loaded, or zeros if it has none.

    A second runtime would keep a second set of threads spinning on the same cores.
    """
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        functions = (library.GOMP_parallel, library.omp_get_thread_num)
    except (OSError, AttributeError):
        return 0, 0
    parallel, thread_number = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return parallel, thread_number


def thread_count() -> int:
    return torch.get_num_threads() if _openmp()[0] else 1

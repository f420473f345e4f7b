"""Runs source text as a module, and explains what went wrong in it."""

from __future__ import annotations

import functools
import re
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType

import torch
from triton.compiler.errors import CompilationError
from triton.errors import TritonError

from kopt.hw.cpu import MissingCompiler, UnsupportedOp
from kopt.records import Failure, Reason, digest

TASK_MODULE = "kopt_task"
CANDIDATE_MODULE = "kopt_candidate"
_DETAIL_LIMIT = 2000

# A worker's scratch folder. @triton.jit reads a function's text from a real file, so every source is saved.
source_folder: Path | None = None


class Rejection(Exception):
    """Ends a judgement with the candidate's failure."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(reason, detail[:_DETAIL_LIMIT])


def import_source(source: str, name: str, seen_as: str | None = None) -> ModuleType:
    """`seen_as` becomes its `__file__`, so that it finds the data files beside it."""
    path = Path(source_folder or _own_folder().name, f"{name}_{digest(source)}.py")
    path.write_text(source, encoding="utf-8")
    module = ModuleType(name)
    module.__file__ = seen_as or str(path)
    sys.modules[name] = module
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


@functools.cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kopt-")


def open_neighbours(task_path: str) -> None:
    """Let a task import the files beside it. They come last, so that one named `random.py` shadows no library."""
    folder = str(Path(task_path).parent)
    if folder not in sys.path:
        sys.path.append(folder)


def explain(error: BaseException, module: str) -> str:
    """The error, and the line of `module` at which it arose."""
    causes = _causes(error)
    message = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, CompilationError) and len(causes) > 1:
        # Triton's own message shows the place and often leaves the cause to the chained error.
        message += f"\n{causes[-1]}"
    if len(message) > _DETAIL_LIMIT - 400:
        message = f"{message[:600]}\n...\n{message[-900:]}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).name.startswith(module)
    ]
    return f"line {frames[-1].lineno} (`{(frames[-1].line or '')[:200]}`): {message}" if frames else message


def failure_of(error: BaseException) -> Failure:
    """Classify an exception that candidate code raised."""
    if isinstance(error, Rejection):
        return error.failure
    causes = _causes(error)
    detail = explain(error, CANDIDATE_MODULE)
    if any(isinstance(cause, UnsupportedOp | MissingCompiler) for cause in causes):
        return Failure(Reason.UNSUPPORTED, detail)
    if is_out_of_memory(error):
        return Failure(Reason.OUT_OF_MEMORY, detail)
    if is_device_fault(error):
        return Failure(Reason.CRASH, f"A kernel faulted; check its masks, offsets and strides. {detail}")
    for kind, reason in (
        (SyntaxError, Reason.SYNTAX_ERROR),
        (ImportError, Reason.IMPORT_ERROR),
        (TritonError, Reason.COMPILE_ERROR),
        (SystemExit, Reason.CRASH),
    ):
        if isinstance(error, kind):
            return Failure(reason, detail)
    in_compiler = any("triton/compiler" in frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return Failure(Reason.COMPILE_ERROR if in_compiler else Reason.RUNTIME_ERROR, detail)


def is_out_of_memory(error: BaseException) -> bool:
    allocation_failed = re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(allocation_failed)


def is_device_fault(error: BaseException) -> bool:
    """Whether the CUDA context is lost for good."""
    faults = "illegal memory access|device-side assert|misaligned address|illegal instruction|launch failure"
    return bool(re.search(faults, str(error)))


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain

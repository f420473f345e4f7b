"""Runs source text as a module, and explains what went wrong in it."""

from __future__ import annotations

import functools
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.errors import TritonError

from kopt.errors import InputError, KoptError
from kopt.hw.cpu import MissingCompiler, UnsupportedOp
from kopt.records import Failure, Reason, Task, digest
from kopt.source.packages import import_root, module_name

TASK_MODULE = "kopt_task"
CANDIDATE_MODULE = "kopt_candidate"
_DETAIL_LIMIT = 2000
_WANTS_CUDA = re.compile(
    r"\bCUDA\b|NVIDIA driver|[Ee]xpected a cuda device|\bis_cuda\b|_cuda_\w+|torch\.cuda\."
    r"|type\s*[=!]=\s*.cuda|max_num_regs|multiprocessor_count"
)
_LACKS_PART_OF_TRITON = re.compile(
    r"(No module named|cannot import name .* from|module) 'triton[.']|trans_[ab]'|'(JITFunction|CompiledKernel)' object"
)

# A worker's scratch folder. @triton.jit reads a function's text from a real file, so every source is saved.
source_folder: Path | None = None
_candidates: list[ModuleType] = []


class Rejection(Exception):
    """Ends a judgement with the candidate's failure."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(reason, detail[:_DETAIL_LIMIT])


def new_module(source: str, name: str, seen_as: str | None = None) -> tuple[ModuleType, str]:
    """An empty module for it, and where its text is saved. `seen_as` becomes `__file__`, for the data beside it."""
    module, path = ModuleType(name), _saved(source, name)
    module.__file__ = seen_as or path
    sys.modules[name] = module
    _candidates.extend([module] * (name == CANDIDATE_MODULE))
    return module, path


def import_source(source: str, name: str, seen_as: str | None = None) -> ModuleType:
    module, path = new_module(source, name, seen_as)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def drop_candidates() -> None:
    """Their loaded kernels may serve later ones, and must not keep the tensors among their globals alive."""
    while _candidates:
        vars(_candidates.pop()).clear()


def _saved(source: str, name: str) -> str:
    path = Path(source_folder or _own_folder().name, f"{name}_{digest(source)}.py")
    path.write_text(source, encoding="utf-8")
    return str(path)


@functools.cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kopt-")


def open_neighbours(task: Task) -> None:
    """Let a task import its package, and the files beside it. Those come last, so that `random.py` hides no library."""
    folder, root = Path(task.path).parent, import_root(task.path, task.source)
    if root != folder.absolute() and str(root) not in sys.path:
        sys.path.insert(0, str(root))  # before an installed copy
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    if task.kind == "operator" and task.script:
        sys.meta_path.insert(0, _WithoutTests(module_name(task.path, root), task))


class _WithoutTests:
    """A package may import the task's own file, as its `__init__.py` often does. That must not run its tests."""

    def __init__(self, name: str, task: Task) -> None:
        self._name, self._task = name, task

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        found = PathFinder.find_spec(name, path) if name == self._name else None
        if found is None or found.origin is None or Path(found.origin).resolve() != Path(self._task.path).resolve():
            return None
        found.loader = SourceFileLoader(name, _saved(self._task.source, TASK_MODULE))
        return found


@contextmanager
def blamed(task: Task, device: torch.device, what: str) -> Iterator[None]:
    """Report what the task's own code raises as bad input."""
    try:
        yield
    except KoptError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error) or is_device_fault(error):
            raise
        raise InputError(blame(task, device, what, error)) from None


def blame(task: Task, device: torch.device, what: str, error: BaseException) -> str:
    if isinstance(error, MissingCompiler):
        return str(error)
    cause = explain(error, TASK_MODULE)
    if device.type != "cuda" and _WANTS_CUDA.search(cause):
        line = cause.partition("`): ")[0] + "`)" if cause.startswith("line ") else cause  # torch's own words mislead
        return (
            f"{task.path} is written for CUDA, and this run is on the CPU. Run it on an NVIDIA GPU. It stops at {line}"
        )
    if _LACKS_PART_OF_TRITON.search(cause):
        return f"{task.path} is written for another release of Triton than {triton.__version__}: {cause}"
    if isinstance(error, CompilationError):
        return f"{task.path} has a kernel that Triton {triton.__version__} does not compile: {cause}"
    return f"{task.path} {what}: {cause}"


def explain(error: BaseException, module: str) -> str:
    """The error, and the line of `module` at which it arose."""
    causes = _causes(error)
    message = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, CompilationError) and len(causes) > 1:
        # Triton's own message shows the place and often leaves the cause to the chained error.
        message += f"\n{causes[-1]}"
    if "CUDA error" in message and is_device_fault(error):
        message = message.partition("\n")[0]  # the rest is torch's advice for debugging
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

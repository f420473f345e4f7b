"""Tells when Triton or torch.compile really compiles, as opposed to reading its cache."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch._dynamo.callback import callback_handler
from triton.compiler.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import build
from triton.runtime.jit import JITFunction

from kopt.hw.worker.channel import Lease

# What kernels are compiled from. Their `make_ir` is reached only when the cache has nothing.
SOURCE_CLASSES = (ASTSource, GluonASTSource)


def give_way_while_compiling(lease: Lease) -> None:
    holds = []

    def notify(compiling: bool) -> None:
        if compiling:
            holds.append(lease.held)
        lease.change("none" if compiling else holds.pop())

    report_compiles(notify)


def report_compiles(notify: Callable[[bool], None]) -> None:
    """Call `notify(True)` as the main thread starts to compile, and `notify(False)` when it is done."""
    compiling = in_dynamo = False

    def note(active: bool) -> None:
        nonlocal compiling
        active = active or in_dynamo
        if active != compiling and threading.current_thread() is threading.main_thread():
            compiling = active
            notify(active)

    def note_dynamo(active: bool) -> None:
        nonlocal in_dynamo
        in_dynamo = active
        note(active)

    def hook(owner: Any, name: str, *, starts: bool = False, ends: bool = False) -> None:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if starts:
                note(True)
            try:
                return original(*args, **kwargs)
            finally:
                if ends:
                    note(False)

        setattr(owner, name, hooked)

    for source in SOURCE_CLASSES:
        hook(source, "make_ir", starts=True)
    hook(JITFunction, "_do_compile", ends=True)
    hook(build, "_build", starts=True, ends=True)  # the C launcher of a GPU kernel
    callback_handler.register_start_callback(lambda _: note_dynamo(True))
    callback_handler.register_end_callback(lambda _: note_dynamo(False))

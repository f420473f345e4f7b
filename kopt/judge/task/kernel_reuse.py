"""Makes a candidate quick to import and launch again, in a process that has seen most of its kernels before."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import defaultdict
from typing import Any

from triton.runtime.jit import JITCallable, JITFunction

from kopt.judge.task.kernel_keys import outline


@functools.cache
def reuse_kernels() -> None:
    """For the rest of the process, functions with one cache key share the kernels that are loaded for them."""
    loaded = defaultdict[tuple[Any, ...], dict[str, Any]](dict)
    create_binder, construct, tokenised_block = JITFunction.create_binder, JITCallable.__init__, inspect.getblock

    def create_sharing_binder(function: Any) -> tuple[Any, ...]:
        own, notes, target, *rest = create_binder(function)
        if function.launch_metadata is None:  # or else a kernel would call into the module that first had it
            own = loaded[type(function), function.cache_key, target]
        return own, notes, target, *rest

    def quick_block(lines: list[str]) -> list[str]:
        return _top_level_function(lines) or tokenised_block(lines)

    def construct_quickly(function: Any, *args: Any, **kwargs: Any) -> None:
        inspect.getblock = quick_block  # type: ignore[assignment]
        try:
            construct(function, *args, **kwargs)
        finally:
            inspect.getblock = tokenised_block

    JITFunction.create_binder, JITCallable.__init__ = create_sharing_binder, construct_quickly


def _top_level_function(lines: list[str]) -> list[str] | None:
    """The one that the lines start with, if its indentation tells. Python's tokeniser would take most of an import."""
    decorators = list(itertools.takewhile(lambda line: line.startswith("@"), lines))
    block = lines[len(decorators) : len(decorators) + 1]
    if not block or not block[0].startswith("def "):
        return None
    block += itertools.takewhile(lambda line: line[0] in " \t\n#)", lines[len(decorators) + 1 :])
    while not block[-1].strip() or block[-1].startswith("#"):
        block.pop()
    try:
        outline("".join(block))
    except SyntaxError:  # it was cut inside a string or brackets
        return None
    return decorators + block

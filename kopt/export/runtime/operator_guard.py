"""The guard of an operator."""

from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Calls, _contiguous, _Unverified, _Verified, _Warner, _with_tf32


class _OperatorGuard(_Warner):
    def __init__(self, name: str, original: Callable, fast: Callable, verified: _Verified) -> None:
        self.name = name
        self.original = original
        self.fast = _with_tf32(fast) if verified.tf32 else fast
        self.calls = _Calls(original, verified)

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            try:
                args, kwargs = self.calls.admit(args, kwargs)
            except _Unverified as cause:
                self.warn(self.name, cause)
            else:
                return _contiguous(self.fast(*args, **kwargs), self.calls.verified.contiguous)
        return self.original(*args, **kwargs)

"""Runs a model under Dynamo with the settings that kopt needs, and leaves the user's own torch.compile alone."""

from __future__ import annotations

import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code, set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx.experimental import _config as shape_config

MOST_GRAPHS = 64  # of one function; further kinds of call run the original

_SETTINGS = {
    "specialize_float": True,  # or each float setting would be a tensor
    "recompile_limit": MOST_GRAPHS,
    "accumulated_recompile_limit": 16 * MOST_GRAPHS,
    "fail_on_recompile_limit_hit": False,
    "suppress_errors": True,  # the original then raises its own error, if there is one
    # Each of these shortcuts lets Dynamo miss a change to the model.
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "record_runtime_overhead": False,
}


def _call_forward(forward: Callable | None, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs) if forward else type(module).forward(module, *args, **kwargs)


class _Frames(threading.local):
    skipped: Any = ()  # the code objects that Dynamo gave up on during this thread's call


class Tracer:
    """Every size is free from the first call on, so the graphs do not depend on the order of the calls.

    With `as_users_do`, it is plain torch.compile, only with caches that can be cleared.
    """

    def __init__(self, backend: Any, *, as_users_do: bool = False) -> None:
        # Dynamo keeps graphs and counts recompiles by code object.
        function = types.FunctionType(_call_forward.__code__.replace(), globals())
        context = torch._dynamo.optimize(backend, dynamic=None if as_users_do else True)
        self.as_users_do = as_users_do
        self._frames = frames = _Frames()
        self._codes = codes = {id(function.__code__): function.__code__}
        if callback := getattr(context, "callback", None):  # there is none where Dynamo is turned off
            convert = callback._torchdynamo_orig_backend

            def with_settings(frame: Any, *args: Any, **kwargs: Any) -> Any:
                codes[id(frame.f_code)] = frame.f_code
                with (
                    torch._dynamo.config.patch({} if as_users_do else _SETTINGS),
                    shape_config.patch({} if as_users_do else {"use_duck_shape": False}),
                ):
                    result = convert(frame, *args, **kwargs)
                if result.guarded_code is None:
                    frames.skipped = [*frames.skipped, frame.f_code]
                return result

            vars(with_settings).update(
                _torchdynamo_orig_backend=convert, _clone_with_backend=convert._clone_with_backend
            )
            callback._torchdynamo_orig_backend = with_settings
        self._compiled = context(function)
        weakref.finalize(self, reset_code, function.__code__).atexit = False

    def __call__(self, forward: Callable | None, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """`forward` is what to call in place of the class's own."""
        self._frames.skipped = []
        try:
            return self._compiled(forward, module, args, kwargs)
        except Exception:
            # Dynamo would never look at these functions again, though the fault was this call's.
            for code in self._frames.skipped:
                set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))
            raise

    def close(self) -> None:
        """Its graphs must not count against the limit of anyone who compiles the same functions."""
        for code in self._codes.values():
            reset_code(code)

"""Runs a model under Dynamo with the settings that kopt needs, and leaves the user's own torch.compile alone."""

from __future__ import annotations

import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import reset_code, set_code_exec_strategy
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.fx.experimental import _config as shape_config

from kopt.backend.shortcuts import DETOUR, MISSED, Detour, Shortcut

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
    "use_lamba_guard_for_object_aliasing": False,  # so that every guard is in the tree that a shortcut watches
}


def _call_forward(forward: Callable | None, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs) if forward else type(module).forward(module, *args, **kwargs)


class _Frames(threading.local):
    skipped: Any = ()  # the code objects that Dynamo gave up on during this thread's call
    is_whole = False  # whether the latest frame became one graph, and so needs no more of Dynamo
    detour: Any = None  # of that graph
    compiled: Any = None  # the whole graph that it made then


class Tracer:
    """Every size is free from the first call on, so the graphs do not depend on the order of the calls.

    With `as_users_do`, it is plain torch.compile, only with caches that can be cleared.
    """

    def __init__(self, backend: Any, *, as_users_do: bool = False) -> None:
        # Dynamo keeps graphs and counts recompiles by code object.
        function = types.FunctionType(_call_forward.__code__.replace(), globals())
        self.as_users_do = as_users_do
        self._frames = frames = _Frames()

        def noting_breaks(module: Any, example_inputs: Any) -> Any:
            frames.is_whole = not module.compile_subgraph_reason.graph_break
            frames.detour = module.meta[DETOUR] = Detour()
            return backend(module, example_inputs)

        context = (
            torch._dynamo.optimize(backend) if as_users_do else torch._dynamo.optimize(noting_breaks, dynamic=True)
        )
        self._shortcuts: list[Shortcut] = []  # the one used last comes first
        root = function.__code__
        self._codes = codes = {id(function.__code__): function.__code__}
        if callback := getattr(context, "callback", None):  # there is none where Dynamo is turned off
            convert = callback._torchdynamo_orig_backend

            def with_settings(frame: Any, *args: Any, **kwargs: Any) -> Any:
                codes[id(frame.f_code)], frames.is_whole = frame.f_code, False
                with (
                    torch._dynamo.config.patch({} if as_users_do else _SETTINGS),
                    shape_config.patch({} if as_users_do else {"use_duck_shape": False}),
                ):
                    result = convert(frame, *args, **kwargs)
                if result.guarded_code is None:
                    frames.skipped = [*frames.skipped, frame.f_code]
                elif frame.f_code is root and frames.is_whole:
                    frames.compiled = result.guarded_code, frames.detour
                return result

            vars(with_settings).update(
                _torchdynamo_orig_backend=convert, _clone_with_backend=convert._clone_with_backend
            )
            callback._torchdynamo_orig_backend = with_settings
        self._compiled = context(function)
        weakref.finalize(self, reset_code, function.__code__).atexit = False

    def __call__(self, forward: Callable | None, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """`forward` is what to call in place of the class's own."""
        if eval_frame._stance.stance != "force_eager":
            scope, shortcuts = {"forward": forward, "module": module, "args": args, "kwargs": kwargs}, self._shortcuts
            for each in shortcuts:
                if (result := each(scope)) is not MISSED:
                    if each is not shortcuts[0]:
                        self._shortcuts = [each, *(other for other in self._shortcuts if other is not each)]
                    return result
        return self._under_dynamo(forward, module, args, kwargs)

    def _under_dynamo(self, forward: Callable | None, module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._frames.skipped = []
        try:
            return self._compiled(forward, module, args, kwargs)
        except Exception:
            # Dynamo would never look at these functions again, though the fault was this call's.
            for code in self._frames.skipped:
                set_code_exec_strategy(code, FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT))
            raise
        finally:
            if compiled := vars(self._frames).pop("compiled", None):
                for each in self._shortcuts:  # a layer may have been replaced
                    each.release()
                entry, detour = compiled
                shortcut = Shortcut(entry.guard_manager, types.FunctionType(entry.code, globals()), detour)
                self._shortcuts = [shortcut, *self._shortcuts][:MOST_GRAPHS]

    def close(self) -> None:
        """Its graphs must not count against the limit of anyone who compiles the same functions."""
        self._shortcuts = []
        for code in self._codes.values():
            reset_code(code)

"""Takes over a module's `forward` in place, with its class and its state unchanged."""

from __future__ import annotations

import copy
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

ATTRIBUTE = "_kopt"
_INSTALLED = ("forward", "__getstate__", "_apply", "_replicate_for_data_parallel")
_HOOKS: weakref.WeakValueDictionary[str, Hook] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Handler(Protocol):
    def call(self, hook: Hook, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An ordinary call, or one from torch.export's non-strict tracing."""

    def begin_traced_call(self, hook: Hook) -> bool:
        """Dynamo has met a call. Returns whether it should trace the original, and not break its graph."""

    def end_traced_call(self, hook: Hook) -> None: ...

    def release(self) -> None:
        """The module's tensors may have been replaced."""

    def close(self) -> None:
        """Its hooks have been removed."""


class Hook:
    """A deep copy or a pickle of the module makes a hook of its own. A shallow copy is the plain module."""

    def __init__(self, module: torch.nn.Module, path: str, handler: Handler, earlier: Callable | None = None) -> None:
        self.module, self.path, self.handler = module, path, handler
        self.earlier = earlier or vars(module).get("forward")  # what the instance had in place of its class's method
        self._name = f"hook {next(_NUMBERS)}"  # Dynamo would take a number that differs among hooks for a free size
        _HOOKS[self._name] = self
        methods = self._forward(), self._state, self._apply, self._replica
        self._installed = dict(zip(_INSTALLED, methods, strict=True))
        self.install()

    def install(self) -> None:
        vars(self.module).update(self._installed, **{ATTRIBUTE: self})
        self._is_installed = True

    def __reduce__(self) -> tuple:
        return Hook, (self.module, self.path, self.handler, self.earlier)

    def original(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        module = self.module
        return self.earlier(*args, **kwargs) if self.earlier else type(module).forward(module, *args, **kwargs)

    def remove(self) -> None:
        table = vars(self.module)
        if table.get("forward") is self._installed["forward"] and self.earlier:
            table["forward"] = self.earlier
        for name, installed in (*self._installed.items(), (ATTRIBUTE, self)):
            if table.get(name) is installed:
                del table[name]
        self._is_installed = False  # someone may have wrapped or kept its `forward`

    def _forward(self) -> Callable:
        module, earlier, name = self.module, self.earlier, self._name

        @torch._dynamo.disable
        def call(args: tuple, kwargs: dict[str, Any]) -> Any:
            return self.handler.call(self, args, kwargs) if self._is_installed else self.original(args, kwargs)

        @functools.wraps(earlier or type(module).forward.__get__(module), updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not (torch.compiler.is_dynamo_compiling() and _begin(name)):
                return call(args, kwargs)
            result = earlier(*args, **kwargs) if earlier else type(module).forward(module, *args, **kwargs)
            _end(name)
            return result

        return forward

    def _state(self) -> Any:
        kind: Any = type(self.module)
        state = kind.__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        return {name: value for name, value in state.items() if value is not self._installed.get(name, self._state)}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self.module)._apply(self.module, *args, **kwargs)
        self.handler.release()
        return result

    def _replica(self) -> torch.nn.Module:
        """DataParallel's copy is plain too, or it would run this module, on this module's device."""
        return copy.copy(self.module)._replicate_for_data_parallel()  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result
def _begin(name: str) -> bool:
    hook = _HOOKS[name]
    return hook._is_installed and hook.handler.begin_traced_call(hook)


@torch.compiler.assume_constant_result
def _end(name: str) -> bool:
    _HOOKS[name].handler.end_traced_call(_HOOKS[name])
    return True


def hook_of(module: Any) -> Hook | None:
    hook = getattr(module, "__dict__", {}).get(ATTRIBUTE)
    return hook if hook and hook.module is module else None


def hooks_in(model: torch.nn.Module) -> list[Hook]:
    return [hook for module in model.modules() if (hook := hook_of(module))]

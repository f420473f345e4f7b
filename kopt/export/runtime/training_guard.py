"""The guards of files that were verified with their gradients."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _Unverified
from kopt.export.runtime.flatten import flatten, unflatten
from kopt.export.runtime.guard import _Guard
from kopt.export.runtime.module_guard import _ModuleGuard
from kopt.export.runtime.settings import _dropout_field

_FUNCTIONAL = "()"  # among the rates of dropout, it stands for calls of dropout functions
_paused = threading.local()  # the guard that has turned its caller's autocast off


class _Resume(Exception):
    """The original must serve the call, under the caller's autocast."""


def _dropout_rates(module: torch.nn.Module) -> dict[str, float]:
    """Of the submodules that drop anything in the mode that they are in."""
    parts = {
        path: part for path, part in module.named_modules() if part.training and getattr(part, "num_layers", 2) > 1
    }
    return {path: rate for path, part in parts.items() if (rate := getattr(part, _dropout_field(part) or "", 0))}


class _TrainingGuard(_ModuleGuard):
    """`frozen` weights were verified without gradients. `rates` are the dropout that was verified; None is any.

    The module calls dropout functions in `dropout_modes`. `autocast` is a type under which the kernels compute what
    the original would, and the types that the results then have.
    """

    def __init__(
        self, *given: Any, frozen: Any = (), rates: Any = None, dropout_modes: Any = (), autocast: Any = None
    ) -> None:
        super().__init__(*given)
        self.frozen_paths, self.rates, self.dropout_modes, self.autocast = frozen, rates, dropout_modes, autocast

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        device, (dtype, results) = self.verified.device, self.autocast or (None, ())
        if not (dtype and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype):
            return super().run(args, kwargs)
        try:
            with torch.autocast(device, enabled=False):
                _paused.guard = self
                leaves, structure = flatten(super().run(args, kwargs))
        except _Resume as cause:
            return self.fall_back(*cause.args)
        finally:
            _paused.guard = None
        types = iter(results)
        return unflatten([leaf.to(next(types)) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

    def fall_back(self, reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if getattr(_paused, "guard", None) is self:
            _paused.guard = None
            raise _Resume(reason, advice, args, kwargs)
        return super().fall_back(reason, advice, args, kwargs)

    def check_gradients(self, tensors: Any) -> None:
        """Every floating-point input was verified with its gradient."""

    def check(self) -> None:
        super().check()
        if any(self.backward_hooks):
            raise _Unverified("hooks", "a submodule has a backward hook; remove it")

    def inspect(self, allows_dropout: bool = True) -> Any:
        if refusal := super().inspect(allows_dropout):
            return refusal
        parts, tables = [*self.module.modules()], ("_backward_hooks", "_backward_pre_hooks")
        self.backward_hooks = [vars(part)[table] for part in parts[1:] for table in tables]
        self.backward_hooks += [getattr(torch.nn.modules.module, f"_global{table}") for table in tables]
        weights = {id(each) for path, each in self.module.named_parameters() if path not in self.frozen_paths}
        if paths := [path for path, each in self.state.items() if each.requires_grad and id(each) not in weights]:
            return "gradients", f"its {paths[0]} was verified without a gradient; freeze it, or run kopt on it again"
        self.dropout = _dropout_rates(self.module)
        # The judge turns the functions off.
        if self.mode in self.dropout_modes and not torch.nn.functional.dropout(torch.ones(1, device="cpu"), 1.0, True):
            self.dropout[_FUNCTIONAL] = 1
        if self.dropout and self.rates is not None and self.dropout != self.rates:
            return "dropout", "its dropout is not as verified; run kopt on it again, or call .eval()"
        return ()


class _TrainingOperatorGuard(_Guard):
    def check_gradients(self, tensors: Any) -> None:
        """Every floating-point input was verified with its gradient."""


def _refuse_second_derivative(_: Any = None) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "kopt's kernels have first derivatives only, so they cannot serve create_graph=True. "
            "Call the original module or function for that."
        )


def _once_differentiable(guard: Any, call: _Call, run: Callable) -> Callable:
    """Autograd would take what a kernel computes in the backward pass for a constant."""

    def marked(tensors: list, *given: Any) -> Any:
        result, own = run(tensors, *given), [*map(id, tensors)]
        for leaf in flatten(result)[0]:
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn and id(leaf) not in own:
                leaf.grad_fn.register_prehook(_refuse_second_derivative)
        return result

    return marked

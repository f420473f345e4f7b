"""The guard of a module that may call dropout functions. Only running it shows whether they are active."""

from typing import Any

import torch

from kopt.export.runtime.calls import _Unverified
from kopt.export.runtime.module_guard import _ModuleGuard
from kopt.export.runtime.settings import _dropout_field


def _random_state() -> list[torch.Tensor]:
    gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpu]


class _DropoutGuard(_ModuleGuard):
    def __init__(self, *given: Any, modes: tuple[str, ...]) -> None:
        super().__init__(*given)
        self.random_modes = modes
        self.steady: set[tuple] = set()  # arrangements in which the original was seen to draw no random numbers

    def inspect(self, allows_dropout: bool = False) -> Any:
        refusal = super().inspect(allows_dropout)
        self.rates = self.mode, *(getattr(part, _dropout_field(part) or "", 0) for part in self.module.modules())
        return refusal

    def check_original(self) -> None:
        super().check_original()
        may_drop = self.mode in self.random_modes and self.rates not in self.steady
        if may_drop and not torch.nn.functional.dropout(torch.ones(1, device="cpu"), 1.0, True):  # not turned off
            raise _Unverified("dropout", "")

    def fall_back(self, reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if reason != "dropout" or advice:
            return super().fall_back(reason, advice, args, kwargs)
        before = _random_state()
        result = self.original(*args, **kwargs)
        if all(map(torch.equal, before, _random_state())):
            self.steady.add(self.rates)
            self.count("first call", "")
        else:
            self.count("dropout", "dropout is active; call .eval()")
        return result

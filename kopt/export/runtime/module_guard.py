"""The guard of a module: it also checks that the module still computes what was verified."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Unverified
from kopt.export.runtime.guard import Verified, _Changed, _Guard
from kopt.export.runtime.settings import _dropout_field


class _ModuleGuard(_Guard):
    """Checks the module in full at its first call and after a change. Each call watches for one."""

    def __init__(self, name: str, module: Any, kind: Any, variants: tuple, verified: Verified) -> None:
        original = functools.wraps(kind.forward.__get__(module))(lambda *a, **k: kind.forward(module, *a, **k))
        super().__init__(name, original, variants, verified)
        self.module, self.kind, self.always_frozen = module, kind, False
        self.forget()

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the module makes a guard of its own

    def forget(self) -> None:
        self.watch: Any = None
        self.attached: dict[Any, Any] = {}  # what each variant keeps for this module
        self.recordings: dict[Any, Any] = {}  # what it keeps only until the module changes
        self.refusal: tuple = ()
        self.plans, self.state, self.refusals, self.pause = {}, {}, 0, 0

    def check(self) -> None:
        if not (self.watch and self.watch.holds()):
            raise _Changed

    def check_gradients(self, tensors: Any) -> None:
        super().check_gradients(tensors)
        super().check_gradients(self.module.parameters())

    def check_original(self) -> None:
        self.pause -= 1  # a module that is changed before every call must not spend its time being checked
        if self.pause < 0 and not (self.watch and self.watch.holds()):
            self.plans, self.recordings, self.watch = {}, {}, None
            try:
                self.refusal = self.inspect()
            except Exception as error:  # any object may be among the settings
                self.refusal, self.watch = ("settings", f"its settings cannot be read: {error!r}"), None
            self.refusals = self.refusals + 1 if self.refusal else 0
            self.pause = min(2**self.refusals // 256, 256)
        if self.refusal:
            self.attached = {}
            raise _Unverified(*self.refusal)
        self.check_gradients(self.state.values())
        self.device = torch.empty(0, device=self.verified.device).device

    def inspect(self, allows_dropout: bool = False) -> Any:
        """A reason and advice if the module is not as verified."""
        module, verified, modes = self.module, self.verified, self.verified.modes
        digests = dict(word.partition(":")[::2] for word in verified.settings.split())
        carried = set.intersection(*({*getattr(each, "carried", verified.varying)} for each in self.variants))
        settings = verified.reader(module, self.kind, digests.keys(), verified.varying, carried)
        self.watch, self.state = settings.watch, settings.tensors
        self.watch.start(carried)
        self.frozen = self.always_frozen or getattr(module, "frozen_weights", False)
        self.mode = mode = "train" if module.training else "eval"
        for part in () if allows_dropout else settings.modules.values():
            if part.training and getattr(part, _dropout_field(part) or "", 0) and getattr(part, "num_layers", 2) > 1:
                return "dropout", "dropout is active; call .eval()"
        if modes and mode not in modes:
            return "mode", f"it was not verified in {mode} mode; call .{next(iter(modes))}()"
        if modes and _opposite_modes(module) != modes[mode]:
            return "mode", f"its submodules are not in the modes that were verified; call .{mode}()"
        if digests and (names := ", ".join(settings.differences(digests)[:4]).replace("@code", "its code")):
            return "settings", f"it differs from what was verified in: {names}; undo that, or run kopt on it again"
        return ()

    def place_of(self, path: str) -> tuple[Any, Any]:
        is_global, rest = path.startswith("globals()."), path.removeprefix("globals().")
        if place := _locate(self.kind.forward.__globals__ if is_global else self.module, rest):
            return place
        raise self.unsettled(f"it has no {path}")

    def unsettled(self, advice: str) -> _Unverified:
        """A first call may build a cache or a state, and gives no cause for a warning."""
        return _Unverified("state", advice) if self.reasons["first call"] else _Unverified("first call", "")


def _locate(owner: Any, path: str) -> Any:
    """The dict or list that holds what a dotted path names, and its key there. None if there is none."""
    tables = (owner._modules, owner._parameters, owner._buffers) if isinstance(owner, torch.nn.Module) else (owner,)
    for holder in (*tables, getattr(owner, "__dict__", None)):
        for key in (
            holder if isinstance(holder, dict) else range(len(holder) if isinstance(holder, list | tuple) else 0)
        ):
            if f"{path}.".startswith(f"{key}."):
                return (holder, key) if path == str(key) else _locate(holder[key], path.removeprefix(f"{key}."))  # type: ignore[index]
    return None


def _opposite_modes(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(path for path, part in module.named_modules() if part.training != module.training)


def with_guard(verified: Verified, *variants: Any, guard_type: type = _ModuleGuard, construct: Any = None) -> Callable:
    """Decorates a subclass of the original. A call goes to the first variant that covers it, or else the original."""

    def decorate(kind: Any) -> type:
        original = kind.__base__

        @functools.wraps(original.__init__)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, original, verified, args, kwargs) if construct else original.__init__(self, *args, **kwargs)
            self._kopt_guard = None

        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (guard := self.__dict__.get("_kopt_guard", False)) is False:
                return original.forward(self, *args, **kwargs)  # False while the constructor runs
            if guard is None or guard.module is not self:
                guard = self._kopt_guard = guard_type(type(self).__name__, self, original, variants, verified)
            return guard.run(args, kwargs)

        def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original._apply(self, *args, **kwargs)
            if (guard := self.__dict__.get("_kopt_guard")) and guard.watch and not guard.watch.holds():
                guard.forget()  # or it would keep the old weights' memory after .to() and its kin
            return result

        kind.__init__, kind.forward, kind._apply = __init__, forward, _apply
        return kind

    return decorate


def _may_go_ahead(guard: _ModuleGuard) -> bool:
    """Whether the original's work may be launched before the check: it is known to change nothing in this mode."""
    verified = guard.verified
    is_known = verified.settings and guard.mode == next(iter(verified.modes))
    return bool(verified.device == "cuda" and is_known and not verified.writes and not verified.varying)

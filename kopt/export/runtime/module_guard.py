"""The guard of a module: it also checks that the module still computes what was verified."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Unverified
from kopt.export.runtime.guard import Verified, _Changed, _Guard, _Plan
from kopt.export.runtime.settings import _dropout_field, _Settings
from kopt.export.runtime.watch import _dict_version

_WALKS_BEFORE_PAUSING = 8


def guarded(*variants: Any, verified: Verified | None = None, construct: Callable | None = None) -> Callable:
    """Decorates a subclass of the original. A call goes to the first variant that covers it, or else the original."""

    def decorate(kind: Any) -> type:
        original = kind.__base__

        @functools.wraps(original.__init__)
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, original, args, kwargs) if construct else original.__init__(self, *args, **kwargs)
            self._kopt_guard = None

        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (guard := self.__dict__.get("_kopt_guard", False)) is False:
                return original.forward(self, *args, **kwargs)  # False while the constructor runs
            if guard is None or guard.module is not self:
                guard = self._kopt_guard = _ModuleGuard(type(self).__name__, self, original, variants, verified)
            return guard.run(args, kwargs)

        def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original._apply(self, *args, **kwargs)
            guard = self.__dict__.get("_kopt_guard")
            if guard and guard.watch and not guard.watch.holds():
                guard.forget()  # or it would keep the old weights' memory after .to() and its kin
            return result

        kind.__init__, kind.forward, kind._apply = __init__, forward, _apply
        return kind

    return decorate


def _locate(owner: Any, path: str) -> tuple[Any, Any]:
    """The dict or list that holds what a dotted path names, and its key there. Raises `KeyError`."""
    tables = (owner._modules, owner._parameters, owner._buffers) if isinstance(owner, torch.nn.Module) else (owner,)
    for holder in (*tables, getattr(owner, "__dict__", None)):
        if isinstance(holder, (list, tuple, dict)):
            for key in holder if isinstance(holder, dict) else range(len(holder)):
                if path == str(key):
                    return holder, key
                if path.startswith(f"{key}."):
                    return _locate(holder[key], path.removeprefix(f"{key}."))
    raise KeyError(path)


def _opposite_modes(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(path for path, part in module.named_modules() if part.training != module.training)


class _ModuleGuard(_Guard):
    """Checks the module in full at its first call and after a change. Each call watches for one."""

    def __init__(self, name: str, module: Any, kind: Any, variants: tuple, verified: Any, frozen: Any = False) -> None:
        def original(*args: Any, **kwargs: Any) -> Any:
            return kind.forward(module, *args, **kwargs)

        original.__wrapped__ = kind.forward.__get__(module)  # type: ignore[attr-defined]
        super().__init__(name, original, variants, verified or variants[0].covers)
        self.module, self.kind, self.always_frozen = module, kind, frozen
        self.steady: set[tuple] = set()  # arrangements in which the original was seen to draw no random numbers
        self.refusals = self.pause = 0
        self.bounding_versions: list[int] = []
        self.forget()

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the module makes a guard of its own

    def forget(self) -> None:
        self.watch: Any = None
        self.refusal: tuple | None = None
        self.plans, self.state = {}, {}
        self.attached: dict[Any, Any] = {}  # what each variant keeps for this module
        self.recordings: dict[Any, Any] = {}  # what it keeps only until the module changes

    @property
    def device(self) -> torch.device:
        on_gpu = self.verified.device == "cuda"
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def may_go_ahead(self) -> bool:
        """Whether the original's work may be launched before `check`: it is known to change nothing in this mode."""
        verified = self.verified
        is_known = verified.settings and verified.modes and self.mode == next(iter(verified.modes))
        return bool(verified.device == "cuda" and is_known and not verified.writes and not verified.varying)

    def place_of(self, path: str) -> tuple[Any, Any]:
        try:
            if path.startswith("globals()."):
                return _locate(self.kind.forward.__globals__, path.removeprefix("globals()."))
            return _locate(self.module, path)
        except KeyError:
            raise self.unsettled(f"it has no {path}") from None

    def unsettled(self, advice: str) -> _Unverified:
        """A first call may build a cache or a state, and gives no cause for a warning."""
        return _Unverified("state", advice) if self.reasons["first call"] else _Unverified("first call", "")

    def make_plan(self, args: tuple, kwargs: dict[str, Any], structure: Any, tensors: list[torch.Tensor]) -> _Plan:
        plan = super().make_plan(args, kwargs, structure, tensors)
        if plan.gpu is not None and not plan.refusal and not all(tensor.is_floating_point() for tensor in tensors):
            plan.run = functools.partial(self.run_with_indices, plan.run)
        return plan

    def check(self) -> None:
        if not self.watch.holds():
            raise _Changed

    def run_with_indices(self, run: Callable, tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Kernels that go ahead of `check` must not stop the device for an index that a change has made valid."""
        if (versions := [*map(_dict_version, self.bounding)]) != self.bounding_versions:
            self.check()
            self.bounding_versions = versions
        return run(tensors, args, kwargs)

    def check_gradients(self, tensors: Any) -> None:
        super().check_gradients(tensors)
        super().check_gradients(self.module.parameters())

    def check_original(self) -> None:
        if self.pause:  # a module that changes before every call would spend its time being checked
            self.pause -= 1
        elif self.watch is None or not self.watch.holds():
            self.plans, self.recordings, self.refusal = {}, {}, None
            try:
                self.inspect()
                self.refusals = 0
            except _Unverified as cause:
                self.refusal, self.attached, self.refusals = cause.args, {}, self.refusals + 1
                self.pause = min(2 ** max(self.refusals - _WALKS_BEFORE_PAUSING, 0) - 1, 255)
        if self.refusal:
            raise _Unverified(*self.refusal)
        super().check_gradients(self.state.values())
        may_drop = self.mode in self.verified.random_modes and self.dropout not in self.steady
        if may_drop and not torch.nn.functional.dropout(torch.ones(1, device="cpu"), 1.0, True):  # not turned off
            raise _Unverified("dropout", "")

    def inspect(self) -> None:
        module, verified = self.module, self.verified
        carried = set.intersection(*({*getattr(each, "carried", verified.varying)} for each in self.variants))
        libraries = verified.libraries if verified.settings else None
        settings = _Settings(module, self.kind, libraries, {*verified.varying}, carried)
        self.watch, self.state = settings.watch, settings.tensors
        self.frozen = self.always_frozen or vars(module).get("frozen_weights", False)
        self.watch.tables.append((vars(module), {"frozen_weights"}, ()))
        modules = dict(module.named_modules())
        fields = [(part, field) for part in modules.values() if (field := _dropout_field(part))]
        self.watch.attributes += [*fields, (torch.nn.functional, "dropout")]
        self.watch.start()
        paths = [path for path, part in modules.items() if {"num_embeddings", "ignore_index"} & vars(part).keys()]
        above = [
            part for path, part in modules.items() if not path or any(f"{p}.".startswith(f"{path}.") for p in paths)
        ]
        self.bounding = [table for part in above for table in (vars(part), part._modules)]
        self.bounding_versions = [*map(_dict_version, self.bounding)]

        self.mode = mode = "train" if module.training else "eval"
        self.dropout = (mode, *(getattr(part, field) for part, field in fields))
        if any(part.training and getattr(part, field) and getattr(part, "num_layers", 2) > 1 for part, field in fields):
            raise _Unverified("dropout", "dropout is active; call .eval()")
        if verified.modes and mode not in verified.modes:
            raise _Unverified("mode", f"it was not verified in {mode} mode; call .{next(iter(verified.modes))}()")
        if verified.modes and _opposite_modes(module) != verified.modes[mode]:
            raise _Unverified("mode", f"its submodules are not in the modes that were verified; call .{mode}()")
        if verified.settings and (names := settings.differences(verified.settings)):
            changed = ", ".join(names[:4])
            raise _Unverified("settings", f"it is not as verified in: {changed}; undo that, or run kopt on it again")

    def fall_back(self, reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        if reason != "dropout" or advice:
            return super().fall_back(reason, advice, args, kwargs)
        # Only running the original shows whether its dropout functions are active.
        before = _random_state()
        result = self.original(*args, **kwargs)
        if all(map(torch.equal, before, _random_state())):
            self.steady.add(self.dropout)
            self.count("first call", "")
        else:
            self.count("dropout", "dropout is active; call .eval()")
        return result


def _random_state() -> list[torch.Tensor]:
    gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpu]

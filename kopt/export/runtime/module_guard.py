"""The guard of a module."""

import copy
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Calls, _contiguous, _Unverified, _Verified, _Warner, _with_tf32
from kopt.export.runtime.twin import _attributes, _dropout_field, _identity, _is_stock, _outline, _Place, _Twin


def _random_state() -> list[torch.Tensor]:
    gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *gpu]


def _set_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0].cpu())
    if state[1:]:
        torch.cuda.set_rng_state(state[1].cpu())


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        return value


def _alike(given: Any, wanted: Any, depth: int = 0) -> bool:
    """Whether two constructor arguments mean the same. Tensors count as weights."""
    given, wanted = _outline(given), _outline(wanted)
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_alike(given[key], wanted[key], depth) for key in given)
    if (given == wanted) is True:
        return True
    if inspect.isfunction(given) and inspect.isfunction(wanted):
        return given.__code__.co_code == wanted.__code__.co_code and _alike(
            (given.__code__.co_consts, given.__code__.co_names, [c.cell_contents for c in given.__closure__ or ()]),
            (wanted.__code__.co_consts, wanted.__code__.co_names, [c.cell_contents for c in wanted.__closure__ or ()]),
            depth,
        )
    if type(given).__name__ != type(wanted).__name__ or depth > 8 or inspect.isroutine(given):
        return False
    if hasattr(given, "__dict__"):
        return _alike(dict(vars(given)), dict(vars(wanted)), depth + 1)
    return repr(given) == repr(wanted)


def _same_values(value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and not tensor.is_meta and torch.equal(value.cpu(), tensor.cpu())


def _structure(model: torch.nn.Module) -> list[tuple]:
    return [
        (path, type(module), len(module._forward_hooks), len(module._forward_pre_hooks), "forward" in vars(module))
        for path, module in model.named_modules()
        if path
    ]


class _ModuleGuard(_Warner):
    """Chooses between the original's `forward` and the winner, a hidden twin that works on the same tensors."""

    def __init__(self, original: type, fast: type, verified_arguments: Callable, verified: _Verified) -> None:
        self.original: Any = original
        self.fast = fast
        self.verified_arguments = verified_arguments
        self.verified = verified
        self.forget()

    def forget(self) -> None:
        self.model: torch.nn.Module | None = None
        self.calls: Any = None
        self.twin: Any = None
        self.own: Any = None  # a module, and the attributes of the task's own classes in it
        self.holders: list[dict[str, Any]] = []
        self.names: list[str] = []
        self.steady: set[tuple] = set()  # arrangements in which the original was seen to draw no random numbers

    def recheck(self) -> None:
        self.model = None

    def __getstate__(self) -> dict[str, Any]:
        kept = "original", "fast", "verified_arguments", "verified", "arguments", "seed", "built", "modes", "structure"
        return {name: vars(self)[name] for name in (*kept, "dtypes", "tensors", "accepted")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.forget()

    def construct(self, model: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.arguments = _copied((args, kwargs))  # a constructor may change its lists
        self.seed = _random_state()
        self.original.__init__(model, *args, **kwargs)
        self.remember(model)

    def remember(self, model: torch.nn.Module) -> None:
        """Note the module as it is now, which is how it was verified."""
        values = {place: holder[place[1]] for place, holder in _attributes(model).items()}
        self.built = {place: _outline(value) for place, value in values.items()}
        self.tensors = {place: value for place, value in values.items() if isinstance(value, torch.Tensor)}
        self.modes = [module.training for module in model.modules()]
        self.structure = _structure(model)
        self.dtypes = {key: _outline(value) for key, value in model.state_dict().items()}
        self.accepted = dict(self.built)

    def run(self, model: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.original.forward(model, *args, **kwargs)
        try:
            if self.calls is None:
                self.calls = _Calls(self.original.forward.__get__(model), self.verified)
            gradients = torch.is_grad_enabled()
            if gradients and any(weight.requires_grad for weight in model.parameters()):
                raise _Unverified("the call needs gradients; call it under torch.no_grad()")
            fast_args, fast_kwargs = self.calls.admit(args, kwargs)
            ready = (model is self.model and self.unchanged()) or self.prepare(model)
        except _Unverified as cause:
            self.warn(self.original.__name__, cause)
            return self.run_original(model, args, kwargs)
        if not ready:
            return self.try_for_dropout(model, args, kwargs)

        twin = self.twin
        if gradients or twin.followed:
            with torch.no_grad():
                twin.follow_weights()
                result = twin.call(*fast_args, **fast_kwargs)
                twin.stamp = twin.current_stamp()
        else:
            result = twin.call(*fast_args, **fast_kwargs)
        if twin.state and twin.give_state():
            self.accepted |= {place: _outline(value) for place, value in zip(twin.state, twin.values, strict=True)}
            self.values = [*map(dict.get, self.holders, self.names)]
            self.copies = [*map(dict, self.tables)]
        return _contiguous(result, self.verified.contiguous)

    def run_original(self, model: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """What the original's own code does to its attributes is state, not a change of settings."""
        if self.own is None or self.own[0] is not model:
            own = {path: vars(module) for path, module in model.named_modules() if not _is_stock(module)}
            self.own = model, [(place, own[place[0]]) for place in self.built if place[0] in own]
        before = [(place, holder, holder.get(place[1])) for place, holder in self.own[1]]
        result = self.original.forward(model, *args, **kwargs)
        for place, holder, value in before:
            now = holder.get(place[1])
            if now is not value and not (isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor)):
                self.accepted[place] = _outline(now)
        return result

    def try_for_dropout(self, model: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Only running the original shows whether its dropout functions are active."""
        before = _random_state()
        result = self.run_original(model, args, kwargs)
        if all(map(torch.equal, before, _random_state())):
            self.steady.add(tuple(module.training for module in model.modules()))
        else:
            self.warn(self.original.__name__, _Unverified("dropout is active; call .eval()"))
        return result

    def unchanged(self) -> bool:
        try:
            return (
                self.hooks == torch.utils.hooks.RemovableHandle.next_id
                and self.tables == self.copies
                and all(map(operator.is_, map(dict.get, self.holders, self.names), self.values))
            )
        except RuntimeError:  # two different tensors were compared
            return False

    def prepare(self, model: torch.nn.Module) -> bool:
        """Check the module in full and bring the twin up to date. Raises `_Unverified`."""
        self.model = None
        if not self.check_mode(model):
            return False
        if _structure(model) != self.structure:
            raise _Unverified("a submodule was replaced or given a hook; undo that, or run kopt on the changed module")
        weights = model.state_dict(keep_vars=True)
        for key, weight in weights.items():
            if isinstance(weight, torch.Tensor):
                self.calls.check_device(weight.device, "its weights")
                if self.dtypes.get(key) != _outline(weight):
                    raise _Unverified(f"{key} changed its type or shape; undo that, or run kopt on the changed module")
                if weight.is_cuda and weight.device.index != torch.cuda.current_device():
                    raise _Unverified("its weights are not on the current GPU; move them there")
        twin = self.twin
        if twin is None or twin.identity != _identity(weights):
            self.twin = twin = self.build_twin(model)
            if self.verified.tf32:
                twin.call = _with_tf32(twin.call)

        attributes = _attributes(model)
        for place, outline in self.accepted.items():
            value = attributes[place][place[1]] if place in attributes else None
            private = place not in twin.shared and place in self.tensors and value is not self.tensors[place]
            moved = private and _same_values(value, self.tensors[place])
            if _outline(value) != outline or (private and not moved):
                name = ".".join(filter(None, place))
                raise _Unverified(f"its attribute {name} was changed; undo that, or run kopt on the changed module")
        twin.take_state()
        if twin.module.training != model.training:
            twin.module.train(model.training)
        self.watch(model, attributes)
        return True

    def check_mode(self, model: torch.nn.Module) -> bool:
        """Returns whether dropout is known to be off."""
        mode = "train" if model.training else "eval"
        for module in model.modules():
            field = _dropout_field(module)
            if field and module.training and getattr(module, field) > 0 and getattr(module, "num_layers", 2) > 1:
                raise _Unverified("dropout is active; call .eval()")
        if mode not in self.verified.modes:
            raise _Unverified(f"it was not verified in {mode} mode; call .{self.verified.modes[0]}()")
        modes = [module.training for module in model.modules()]
        if modes != (self.modes if mode == self.verified.built_mode else [model.training] * len(modes)):
            raise _Unverified(f"its submodules are not in the modes that were verified; call .{mode}()")
        if mode not in self.verified.random_modes or tuple(modes) in self.steady:
            return True
        return bool(torch.nn.functional.dropout(torch.ones(1, device="cpu"), 1.0, True))  # turned off altogether

    def build_twin(self, model: torch.nn.Module) -> _Twin:
        ambient = _random_state()
        try:
            with torch.inference_mode(False), torch.no_grad():
                args, kwargs = self.checked_arguments(model)
                _set_random_state(self.seed)
                try:
                    with torch.device(self.verified.device):
                        fast = self.fast(*args, **kwargs)
                except (RuntimeError, TypeError):  # its constructor needs the host, as for numpy
                    fast = self.fast(*args, **kwargs)
                return _Twin(model, fast.to(self.verified.device), self.built)
        finally:
            _set_random_state(ambient)

    def checked_arguments(self, model: torch.nn.Module) -> tuple[tuple, dict[str, Any]]:
        """The constructor's arguments, spelled as the winner was given them."""
        signature = inspect.signature(self.original.__init__.__get__(model))
        args, kwargs = _copied(self.arguments)
        by_position = self.verified_arguments()
        by_name: dict[str, Any] = {}
        if by_position is None or isinstance(by_position, dict):
            by_position, by_name = (), by_position or {}
        elif not isinstance(by_position, (tuple, list)):
            by_position = (by_position,)
        given, wanted = signature.bind(*args, **kwargs), signature.bind(*by_position, **by_name)
        given.apply_defaults()
        wanted.apply_defaults()
        if not _alike(given.arguments, wanted.arguments):
            raise _Unverified("it was built with other arguments than get_init_inputs(); run kopt on these")
        named = given.arguments | kwargs
        return given.args[: len(by_position)], {name: named[name] for name in by_name}

    def watch(self, model: torch.nn.Module, attributes: dict[_Place, dict[str, Any]]) -> None:
        """List what `unchanged` compares on every call."""
        self.tables = [table for m in model.modules() for table in (m._modules, m._parameters, m._buffers) if table]
        self.copies = [*map(dict, self.tables)]
        watched = [(vars(torch.nn.functional), "dropout")] if self.verified.random_modes else []
        for path, module in model.named_modules():
            if not _is_stock(module):
                watched += [(holder, name) for (owner, name), holder in attributes.items() if owner == path]
            varying = [name for name in ("p", "dropout", "momentum", "lower") if name in vars(module)]
            if varying or not _is_stock(module):
                watched += [(vars(module), name) for name in ("training", *varying)]
        self.holders = [holder for holder, _ in watched]
        self.names = [name for _, name in watched]
        self.values = [*map(dict.get, self.holders, self.names)]
        self.hooks = torch.utils.hooks.RemovableHandle.next_id
        self.model = model

"""Runs a free-form winning class, as a hidden twin, on the original module's own tensors."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kopt.export.runtime.calls import _Call, _checked, _show_value, _Unverified
from kopt.export.runtime.deep_settings import _content_of
from kopt.export.runtime.dropout import _random_state
from kopt.export.runtime.flatten import leaves_by_path
from kopt.export.runtime.marks import _code_mark
from kopt.export.runtime.module_guard import _locate, _may_go_ahead
from kopt.export.runtime.settings import _dropout_field
from kopt.export.runtime.weight_cache import _Updates


class _Built(NamedTuple):
    """How a module was constructed, as its twin must be too."""

    args: tuple
    kwargs: dict[str, Any]
    random_state: list[torch.Tensor]
    contents: dict[str, str]  # of its tensors outside the state_dict


def construct_for_twin(module: Any, original: Any, verified: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    (given, named), random_state = _copied((args, kwargs)), _random_state()  # a constructor may change its lists
    original.__init__(module, *args, **kwargs)
    names = {word.partition(":")[0] for word in verified.settings.split()}
    unsaved = _unsaved(module, verified.reader(module, original, names, verified.varying, verified.varying).tensors)
    module._kopt_built = _Built(given, named, random_state, {path: _content_of(each) for path, each in unsaved.items()})


def _unsaved(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    saved = {id(value) for value in module.state_dict(keep_vars=True).values()}
    return {path: each for path, each in tensors.items() if id(each) not in saved and not each.is_meta}


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError):
        return value


def _set_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0].cpu())
    if state[1:]:
        torch.cuda.set_rng_state(state[1].cpu())


def _meaning_of(value: Any) -> Any:
    """Of a constructor's arguments. Tensors among them count as weights."""

    def meaning(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, leaf.shape
        if inspect.isfunction(leaf):
            cells = [cell.cell_contents for cell in leaf.__closure__ or ()]
            return _code_mark(leaf.__code__), _meaning_of([each for each in cells if each is not leaf])
        return re.sub(r" at 0x\w+", "", repr(leaf))

    return {path: meaning(leaf) for path, leaf in leaves_by_path(value).items()}


class Twin:
    """`arguments` is the task's `get_init_inputs`."""

    def __init__(self, kind: type, arguments: Callable = tuple, updates: type = _Updates) -> None:
        self.kind, self.arguments, self.updates = kind, arguments, updates

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        if self not in guard.recordings:
            for weight in (*guard.module.parameters(), *guard.module.buffers()):
                guard.check_device(weight.device, "its weights")
            twin = guard.attached.get(self)
            if twin is None or twin.memory != _memory_in(guard):
                guard.attached.pop(self, None)
                twin = guard.attached[self] = _AttachedTwin(guard, self.build(guard), self.updates)
            twin.follow()
            guard.recordings[self] = twin
        twin = guard.recordings[self]
        return lambda tensors, args, kwargs: twin.run(*call.as_verified(args, kwargs))

    def build(self, guard: Any) -> torch.nn.Module:
        ambient, built, device = _random_state(), guard.module._kopt_built, guard.device
        try:
            with torch.inference_mode(False), torch.no_grad():
                args, kwargs = self.checked_arguments(guard, built)
                _set_random_state(built.random_state)
                try:
                    with device:
                        return self.kind(*args, **kwargs).to(device)
                except (RuntimeError, TypeError):  # its constructor needs the host, as for numpy
                    return self.kind(*args, **kwargs).to(device)
        finally:
            _set_random_state(ambient)

    def checked_arguments(self, guard: Any, built: _Built) -> tuple[tuple, dict[str, Any]]:
        """The constructor's arguments, by position or by name as the winner was given them."""
        signature = inspect.signature(guard.kind.__init__.__get__(guard.module))
        args, kwargs = _copied((built.args, built.kwargs))
        by_position = self.arguments()
        by_name: dict[str, Any] = {}
        if by_position is None or isinstance(by_position, dict):
            by_position, by_name = (), by_position or {}
        elif not isinstance(by_position, (tuple, list)):
            by_position = (by_position,)
        given, wanted = signature.bind(*args, **kwargs), signature.bind(*by_position, **by_name)
        given.apply_defaults()
        wanted.apply_defaults()
        if _meaning_of(given.arguments) != _meaning_of(wanted.arguments):
            raise _Unverified("settings", "it was built with other arguments than get_init_inputs(); run kopt on these")
        named = given.arguments | kwargs
        return given.args[: len(by_position)], {name: named[name] for name in by_name}


def _memory_in(guard: Any) -> dict[str, tuple]:
    tensors = {path: each for path, each in guard.state.items() if path not in guard.verified.varying}
    return {path: (each.data_ptr(), each.stride(), each.shape, each.dtype) for path, each in tensors.items()}


class _Updated(Exception):
    """A tensor has changed, of which the twin may keep a copy."""


class _AttachedTwin:
    """Its tensors are the module's memory under version counters of their own, so loading them disturbs nobody."""

    def __init__(self, guard: Any, fast: Any, updates_type: type) -> None:
        self.guard, self.fast, self.updates_type, self.memory = guard, fast, updates_type, _memory_in(guard)
        for part in fast.modules():
            if field := _dropout_field(part):
                setattr(part, field, 0.0)
        self.saved = guard.module.state_dict(keep_vars=True)
        self.load()
        owned = {id(tensor) for tensor in (*fast.parameters(), *fast.buffers())}
        for key, theirs in fast.state_dict(keep_vars=True).items():
            ours = self.saved[key]
            if not isinstance(ours, torch.Tensor):
                continue
            is_weight = isinstance(ours, torch.nn.Parameter)
            is_slow = is_weight and ours.is_cuda and ours.data_ptr() % 16  # an aligned copy is read faster
            if _show_value(ours) == _show_value(theirs) and id(theirs) in owned and not is_slow:
                theirs.data = ours.data
            elif not is_weight:
                raise _Unverified("state", f"the buffer {key} is not laid out as it was verified")
        self.private = {}  # the twin has no such tensor, so it holds only while the module's is as it was built
        self.shared = []
        for path, ours in _unsaved(guard.module, guard.state).items():
            theirs = self.value_at(fast, path)
            if path in guard.verified.varying:
                continue
            if isinstance(theirs, torch.Tensor) and (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape):
                self.shared.append((ours, theirs))
                if _show_value(ours) == _show_value(theirs) and ours.device == theirs.device:
                    theirs.data = ours.data
            else:
                self.private[path] = ours
        # Hooks and a `__call__` that the winner inherits have already run, on the original.
        hooked = [bool(each._forward_hooks or each._forward_pre_hooks) for each in (fast, guard.module)]
        own_call = type(fast).__call__ not in (torch.nn.Module.__call__, type(guard.module).__call__)
        self.call = fast if hooked == [True, False] or own_call else fast.forward

    @staticmethod
    def value_at(module: Any, path: str) -> Any:
        """The class itself stands for what is absent."""
        place = _locate(module, path)
        return place[0][place[1]] if place else _AttachedTwin

    def load(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.fast.load_state_dict(self.saved)

    def follow(self) -> None:
        """Bring the twin up to the module as the guard has just found it."""
        guard, verified = self.guard, self.guard.verified
        if self.fast.training != guard.module.training:
            self.fast.train(guard.module.training)
        self.ahead = _may_go_ahead(guard)
        # What calls write is shared, and changes too often to be looked at.
        in_timed_mode = guard.mode == next(iter(verified.modes))
        written = {*verified.writes, *verified.varying, *(() if in_timed_mode else dict(guard.module.named_buffers()))}
        weights = [each for path, each in guard.state.items() if path not in written and not each.is_meta]
        self.updates = self.updates_type(weights, guard.device, guard.frozen)
        self.update()

    def update(self) -> None:
        contents = self.guard.module._kopt_built.contents
        for path, tensor in self.private.items():
            if contents.get(path) != _content_of(tensor):
                raise _Unverified("settings", f"its tensor {path} was changed; undo that, or run kopt on it again")
        self.load()
        with torch.inference_mode(False), torch.no_grad():
            for ours, theirs in self.shared:
                theirs.copy_(ours)
        self.updates.accept()

    def check(self) -> None:
        self.guard.check()
        if self.updates.happened():
            raise _Updated

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        work = functools.partial(self.work, args, kwargs)
        if not self.updates.can_check():
            return _checked(work, self.guard.check, False)
        self.updates.start()
        try:
            return _checked(work, self.check, self.ahead)
        except _Updated:
            self.update()
        return work()

    def work(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():  # the twin's own parameters may ask for gradients
            with torch.no_grad():
                return self.work(args, kwargs)
        if not (varying := self.guard.verified.varying):
            return self.call(*args, **kwargs)
        for path, layouts in varying.items():
            value = self.value_at(self.guard.module, path)
            if isinstance(value, torch.Tensor) and f"{value.dtype}{list(value.shape)}" not in layouts:
                raise _Unverified("state", f"its {path} has a shape or a type that was not verified")
        self.hand_over(self.guard.module, self.fast)
        result = self.call(*args, **kwargs)
        self.hand_over(self.fast, self.guard.module)
        return result

    def hand_over(self, source: Any, target: Any) -> None:
        """The attributes that calls set pass between the two, so that either can go on where the other stopped."""
        for path in self.guard.verified.varying:
            value = self.value_at(source, path)
            if value is not _AttachedTwin and self.value_at(target, path) is not _AttachedTwin:
                holder, key = _locate(target, path)
                holder[key] = value.to(self.guard.device) if isinstance(value, torch.Tensor) else value

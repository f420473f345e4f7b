"""Tells the calls that were verified from all others."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

_Call = tuple[tuple, dict[str, Any]]


class _Verified(NamedTuple):
    device: str  # "cpu" or "cuda"
    arch: str  # of a GPU
    positional: int  # how many arguments were passed by position
    keywords: tuple[str, ...]
    inputs: dict[str, Any]  # a tensor's (dtype, shape, stride), or a plain value's repr
    contiguous: tuple[str, ...]  # the outputs that the original returns contiguous
    tf32: bool = False  # on during the fast path, as --precision had it
    modes: tuple[str, ...] = ()
    built_mode: str = ""  # the mode that was verified just as the constructor leaves it
    random_modes: tuple[str, ...] = ()  # those in which the original may call a dropout function


class _Unverified(Exception):
    """Says what differs from the verified call, and how to get the fast path."""


def _fingerprint(value: Any) -> Any:
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        try:
            return value.dtype, value.shape, value.stride(), value.device, value.data_ptr() % 16
        except RuntimeError:
            return "a tensor without plain storage"
    if isinstance(value, (tuple, list)):
        return [*map(_fingerprint, value)]
    if isinstance(value, dict):
        return dict(zip(value, map(_fingerprint, value.values()), strict=True))
    if hasattr(kind, "__dataclass_fields__"):
        return kind, [_fingerprint(getattr(value, name)) for name in kind.__dataclass_fields__]
    return f"a {kind.__name__}" if isinstance(value, torch.Tensor) else repr(value)


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")
    elif hasattr(type(value), "__dataclass_fields__"):
        for name in value.__dataclass_fields__:
            yield from _leaves(getattr(value, name), f"{path}.{name}")
    else:
        yield path, value


def _contiguous(value: Any, wanted: tuple[str, ...], path: str = "output") -> Any:
    """The result laid out as the original's, so that callers can go on using `.view` on it."""
    if type(value) is torch.Tensor:
        return value.contiguous() if path in wanted else value
    if isinstance(value, (tuple, list)):
        items = [_contiguous(item, wanted, f"{path}[{index}]") for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = _contiguous(item, wanted, f"{path}[{key!r}]")
    return value


def _with_tf32(function: Callable) -> Callable:
    matmul = torch.backends.cuda.matmul

    def call(*args: Any, **kwargs: Any) -> Any:
        if matmul.fp32_precision == "tf32":
            return function(*args, **kwargs)
        before = matmul.fp32_precision
        matmul.allow_tf32 = True
        try:
            return function(*args, **kwargs)
        finally:
            matmul.allow_tf32 = False
            matmul.fp32_precision = before

    return call


def _layout(dtype: Any, shape: tuple, stride: tuple) -> str:
    # The stride of an axis of one element addresses nothing.
    steps = [step if size > 1 else 0 for size, step in zip(shape, stride, strict=True)]
    return f"{str(dtype).removeprefix('torch.')}{list(shape)} with strides {steps}"


def _recogniser(example: tuple, gpu: int) -> Callable[[tuple], bool] | None:
    """A quick test for arguments like `example`, where they are plain enough for one."""
    places = [place for place, value in enumerate(example) if isinstance(value, torch.Tensor)]
    plain = [(place, value) for place, value in enumerate(example) if place not in places]
    if any(example[place].requires_grad for place in places):
        return None
    if not all(isinstance(value, (type(None), int, float, str, torch.dtype)) for _, value in plain):
        return None
    try:
        # In C, this compares classes, types, devices, shapes, strides, requires_grad, autocast and tracing.
        guards = torch._C._dynamo.guards.TensorGuards
        alike = guards(*(example[i] for i in places), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None
    count, forward_ad = len(example), torch.autograd.forward_ad

    def recognise(args: tuple) -> bool:
        if len(args) != count or forward_ad._current_level >= 0 or (gpu >= 0 and gpu != torch._C._cuda_getDevice()):
            return False
        for place, value in plain:
            if type(args[place]) is not type(value) or args[place] != value:
                return False
        tensors = [args[place] for place in places] if plain else args
        if not alike(*tensors):
            return False
        misalignment = 0
        for tensor in tensors:
            misalignment |= tensor.data_ptr() % 16
        return not misalignment

    return recognise


class _Calls:
    """Checks a call in full when it is first seen, and from then on by comparing it with the last one."""

    def __init__(self, original: Callable, verified: _Verified) -> None:
        self.signature = inspect.signature(original)
        self.verified = verified
        self.gpu = -1
        self.accepted: Any = None
        self.repeat: Callable[[tuple], bool] | None = None
        self.names: tuple[str, ...] = ()
        self.respell: Callable[[tuple], _Call]

    def admit(self, args: tuple, kwargs: dict[str, Any]) -> _Call:
        """The call as the kernels take it. Raises `_Unverified`."""
        values, names = ((*args, *kwargs.values()), (*kwargs,)) if kwargs else (args, ())
        if self.repeat and names == self.names and self.repeat(values):
            return self.respell(values)
        if torch._C._is_any_autocast_enabled():
            raise _Unverified("autocast is on; call it outside torch.autocast")
        if torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0:
            raise _Unverified("the call is being traced or differentiated; call it directly")
        if torch.is_grad_enabled():
            for _, value in _leaves(values, ""):
                if isinstance(value, torch.Tensor) and value.requires_grad:
                    raise _Unverified("the call needs gradients; call it under torch.no_grad()")

        seen = [*map(_fingerprint, values)]
        if seen != self.accepted or names != self.names:
            respell = self.speller(values, names)
            self.check(respell(values))
            self.accepted, self.names, self.respell, self.repeat = seen, names, respell, None
        if self.gpu >= 0 and self.gpu != torch._C._cuda_getDevice():
            raise _Unverified(f"its inputs are not on the current GPU; call it under torch.cuda.device({self.gpu})")
        if list not in map(type, seen):
            self.repeat = _recogniser(values, self.gpu)
        return self.respell(values)

    def speller(self, values: tuple, names: tuple[str, ...]) -> Callable[[tuple], _Call]:
        """What passes each value by position or by name as the verified call did, and drops spelled-out defaults."""
        parameters = self.signature.parameters
        count, wanted = len(values) - len(names), self.verified.positional
        slots: list[Any] = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        slots += range(len(slots), max(count, wanted))
        defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        given = {slot: place for place, slot in enumerate([*slots[:count], *names])}
        if len(given) < len(values):
            raise _Unverified("an argument is given twice")
        places = {name: len(values) + place for place, name in enumerate(defaults)} | given
        filling = tuple(defaults.values())
        try:
            by_position = [places.pop(slot) for slot in slots[:wanted]]
            by_name = {name: places.pop(name) for name in self.verified.keywords}
        except KeyError as missing:
            raise _Unverified(f"the verified call also passed argument {missing}") from None
        for name in places.keys() & given.keys():
            if name not in defaults or _fingerprint(values[given[name]]) != _fingerprint(defaults[name]):
                raise _Unverified(f"the verified call did not pass argument {name!r}; run kopt on this call")

        def respell(values: tuple) -> _Call:
            values += filling
            return (*map(values.__getitem__, by_position),), {name: values[at] for name, at in by_name.items()}

        return respell if by_name or count < wanted else lambda values: (values[:wanted], {})

    def check(self, call: _Call) -> None:
        given = dict([*_leaves(call[0], "args"), *_leaves(call[1], "kwargs")])
        devices = set()
        for path in given | self.verified.inputs:
            wanted = self.verified.inputs.get(path, "absent")
            wanted = _layout(*wanted) if isinstance(wanted, tuple) else wanted
            found = _fingerprint(given[path]) if path in given else "absent"
            if isinstance(found, tuple):
                *layout, device, misalignment = found
                devices.add(device)
                if misalignment:
                    raise _Unverified(f"{path} is not aligned to 16 bytes; pass a clone of it")
                found = _layout(*layout)
            elif callable(given.get(path)):
                found, wanted = (re.sub(r" at 0x\w+", "", text) for text in (found, wanted))
            if found != wanted:
                raise _Unverified(f"{path} is {found[:200]}, not {wanted[:200]}; pass that, or run kopt on this call")
        if len(devices) > 1:
            raise _Unverified("its inputs are on several devices; move them to one")
        for device in devices:
            self.check_device(device, "its inputs")
            self.gpu = device.index if device.type == "cuda" else -1

    def check_device(self, device: torch.device, what: str) -> None:
        if device.type != self.verified.device:
            raise _Unverified(f"{what} are on {device}; move them to {self.verified.device}")
        if device.type == "cuda":
            arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
            if arch != self.verified.arch.rstrip("af"):
                raise _Unverified(f"this GPU is {arch}, not {self.verified.arch}; run kopt on this GPU")


class _Warner:
    warned = False

    def warn(self, name: str, cause: Exception) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"{name} runs its original code, not kopt's fast path, because {cause}.", stacklevel=4)

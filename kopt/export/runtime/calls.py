"""Tells the calls that were verified from all others."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LEAF_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None), torch.dtype})


class _Unverified(Exception):
    """Raised with a reason, which is counted, and a clause that says what differs and how to get the fast path."""


def _recogniser(*tensors: torch.Tensor) -> Callable[..., bool]:
    """In C, it compares classes, types, devices, shapes, strides, requires_grad, and modes such as autocast."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _matcher(args: tuple, kwargs: dict[str, Any]) -> Callable[[tuple, dict], Any] | None:
    """The quickest way to know this very form of call again: it gives such a call's tensors, or else None."""
    values = (*args, *kwargs.values())
    kinds, names, is_tensor = [*map(type, values)], [*kwargs], [*map(torch.is_tensor, values)]
    tensors, is_other = [*itertools.compress(values, is_tensor)], [not each for each in is_tensor]
    if not tensors or not _LEAF_TYPES.issuperset(kinds):
        return None
    others, recognise = [*map(repr, itertools.compress(values, is_other))], _recogniser(*tensors)
    has_autocast, has_gradients, modes = torch._C._is_any_autocast_enabled, torch.is_grad_enabled, _modes()
    forward_ad, count = torch.autograd.forward_ad, len(values)

    def match(args: tuple, kwargs: dict[str, Any]) -> Any:
        if names or kwargs:
            if [*kwargs] != names:
                return None
            args = (*args, *kwargs.values())
        if len(args) != count or (has_gradients(), has_autocast(), forward_ad._current_level) != modes:
            return None
        if not others:
            return [*args] if recognise(*args) else None
        if [*map(type, args)] != kinds or [*map(repr, itertools.compress(args, is_other))] != others:
            return None
        tensors = [*itertools.compress(args, is_tensor)]
        return tensors if recognise(*tensors) else None

    return match


def _modes() -> tuple:
    return torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), torch.autograd.forward_ad._current_level


def _strides_of(layout: tuple) -> tuple[int, ...]:
    """A layout is a type, a shape and, unless it is contiguous, the strides."""
    return layout[2] if layout[2:] else torch.empty(layout[1], device="meta").stride()


def _show_layout(*layout: Any) -> str:
    dtype, shape = layout[:2]
    # The stride of an axis of one element addresses nothing.
    steps = [step if size > 1 else 0 for size, step in zip(shape, _strides_of(layout), strict=True)]
    return f"{str(dtype).removeprefix('torch.')}{list(shape)} with strides {steps}"


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_conj() or tensor.is_neg() or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def _show_value(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return _show_layout(value.dtype, value.shape, value.stride()) if _is_plain(value) else f"a {type(value).__name__}"


class _Call:
    """A call whose arguments are matched to `inputs`: by path, a tensor's layout or a plain value's repr."""

    def __init__(
        self, signature: inspect.Signature, inputs: dict[str, Any], ranges: Any, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        self.defaults = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
        self.find_arguments(signature, inputs, args, kwargs)
        roots = {place: f"args[{index}]" for index, place in enumerate(self.by_position)}
        roots |= {place: f"kwargs[{name!r}]" for name, place in self.by_name.items()}
        self.leaves: dict[str, Any] = {}
        self.places: dict[str, int] = {}  # of its tensors, among those of `outline`
        for place, rest, leaf in self.leaves_of((*args, *kwargs.values(), *self.defaults.values())):
            if place in roots:
                self.leaves[roots[place] + rest] = leaf
                if isinstance(leaf, torch.Tensor) and place < len(args) + len(kwargs):
                    self.places[roots[place] + rest] = len(self.places)
        self.sizes: dict[str, int] = {}
        if ranges:
            self.sizes, inputs = ranges.fit(inputs, self.leaves)
        for path in self.leaves | inputs:
            self.compare(path, inputs.get(path, "absent"))

    @staticmethod
    def outline(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, list[torch.Tensor]]:
        """A key of a call's circumstances, shapes and plain values, and its tensors."""
        key, tensors = [*_modes(), *kwargs], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                key.append(value.is_nested or value.shape)
            else:
                key.append(repr(value))
        return tuple(key), tensors

    @staticmethod
    def leaves_of(values: tuple) -> Iterator[tuple[int, str, Any]]:
        return ((place, "", value) for place, value in enumerate(values))

    def find_arguments(self, signature: inspect.Signature, inputs: dict[str, Any], args: tuple, kwargs: dict) -> None:
        """Any argument may come by position or by name, and one that the verified call left out must be its default."""
        positions = [int(found[1]) for path in inputs if (found := re.match(r"args\[(\d+)\]", path))]
        keywords = [found[1] for path in inputs if (found := re.match(r"kwargs\['(.*?)'\]", path))]
        slots: list[Any] = [name for name, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        count = max(max(positions, default=-1) + 1, len(slots - self.defaults.keys() - {*keywords}))
        slots += range(len(slots), max(len(args), count))
        values = (*args, *kwargs.values())
        given = {slot: place for place, slot in enumerate([*slots[: len(args)], *kwargs])}
        if len(given) < len(values):
            raise _Unverified("arguments", "an argument is given twice")
        places = {name: len(values) + place for place, name in enumerate(self.defaults)} | given
        try:
            self.by_position = [places.pop(slot) for slot in slots[:count]]
            self.by_name = {name: places.pop(name) for name in dict.fromkeys(keywords)}
        except KeyError as missing:
            raise _Unverified("arguments", f"the verified call also passed argument {missing}") from None
        for name in places.keys() & given.keys():
            value = values[given[name]]
            if name not in self.defaults or torch.is_tensor(value) or repr(value) != repr(self.defaults[name]):
                raise _Unverified("arguments", f"the verified call did not pass {name!r}; run kopt on this call")

    def compare(self, path: str, wanted: Any) -> None:
        leaf = self.leaves.get(path)
        found = _show_value(leaf) if path in self.leaves else "absent"
        reason = "shape" if isinstance(wanted, tuple) and path in self.places else "arguments"
        wanted = _show_layout(*wanted) if isinstance(wanted, tuple) else wanted
        if callable(leaf):
            found, wanted = (re.sub(r" at 0x\w+", "", text) for text in (found, wanted))
        if found != wanted or (torch.is_tensor(leaf) and path not in self.places):
            raise _Unverified(reason, f"{path} is {found[:200]}, not {wanted[:200]}; pass that, or run kopt on it")

    def as_verified(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """The arguments of a call like this one, by position or by name as the verified call had them."""
        values = (*args, *kwargs.values(), *self.defaults.values())
        by_name = {name: values[place] for name, place in self.by_name.items()} if self.by_name else {}
        return (*map(values.__getitem__, self.by_position),), by_name


def _checked(work: Callable[[], Any], check: Callable[[], None], ahead: bool) -> Any:
    """`check` raises if the work is not the right one. Work that changes nothing goes `ahead` and hides its time."""
    if not ahead:
        check()
        return work()
    try:
        return work()
    finally:
        check()

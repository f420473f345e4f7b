"""Runs the winning module on the original module's own weights, buffers and attributes."""

import operator
from typing import Any

import torch

from kopt.export.runtime.calls import _fingerprint, _Unverified

_Place = tuple[str, str]  # a submodule's path, and the name of one of its attributes
_version_of = operator.attrgetter("_version")


def _is_stock(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _is_hooked(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _dropout_field(module: torch.nn.Module) -> str | None:
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return "p"
    return "dropout" if isinstance(module, (torch.nn.RNNBase, torch.nn.MultiheadAttention)) else None


def _is_data(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (type(None), int, float, str, torch.dtype, torch.Tensor))


def _outline(value: Any) -> Any:
    """A value without its tensors' contents and devices."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape)
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: _outline(item) for key, item in items}
    return value


def _attributes(root: torch.nn.Module) -> dict[_Place, dict[str, Any]]:
    """Each plain attribute and unsaved buffer, with the dict that holds it."""
    found = {}
    machinery = vars(torch.nn.Module()).keys()
    for path, module in root.named_modules():
        for name in vars(module).keys() - machinery - {_dropout_field(module)}:
            if _is_data(vars(module)[name]) and not (_is_stock(module) and name.startswith("_")):
                found[path, name] = vars(module)
        for name in module._non_persistent_buffers_set.intersection(module._buffers.keys()):
            found[path, name] = module._buffers
    return found


def _substitute(value: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_substitute(item, tensors) for item in value)
    if isinstance(value, (list, dict)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = _substitute(item, tensors)
    return tensors.get(id(value), value)


def _identity(weights: dict[str, Any]) -> list[tuple]:
    return [(id(weight), _fingerprint(weight)) for weight in weights.values() if isinstance(weight, torch.Tensor)]


def _repacks_on_load(module: torch.nn.Module) -> bool:
    loaders = type(module).load_state_dict, type(module)._load_from_state_dict
    hooked = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooked) or any(not loader.__module__.startswith("torch.") for loader in loaders)


class _Twin:
    def __init__(self, model: torch.nn.Module, fast: torch.nn.Module, built: dict[_Place, Any]) -> None:
        self.module = fast
        self.weights = model.state_dict(keep_vars=True)
        self.identity = _identity(self.weights)
        fast.load_state_dict(model.state_dict())
        for module in fast.modules():
            if field := _dropout_field(module):
                setattr(module, field, 0.0)
        copied = self.share_weights()
        # A weight that the winner keeps in a form of its own is loaded again whenever it changes.
        self.followed = list(self.weights.values()) if any(map(_repacks_on_load, fast.modules())) else copied
        self.stamp = self.current_stamp()

        ours, theirs = _attributes(model), _attributes(fast)
        self.shared = {
            place: (ours[place], holder)
            for place, holder in theirs.items()
            if place in ours and place in built and _outline(holder[place[1]]) == built[place]
        }
        # The numbers on torch's own modules are settings, which no call changes.
        self.state = [p for p in self.shared if type(built[p]) is tuple or not _is_stock(fast.get_submodule(p[0]))]
        self.holders = [self.shared[place][1] for place in self.state]
        self.names = [name for _, name in self.state]
        self.values: list[Any] = []
        # Hooks and a `__call__` that the winner inherits have already run, on the original.
        own_hooks = _is_hooked(fast) and not _is_hooked(model)
        own_call = type(fast).__call__ not in (torch.nn.Module.__call__, type(model).__call__)
        self.call = fast if own_hooks or own_call else fast.forward

    def share_weights(self) -> list[torch.Tensor]:
        """Returns the weights that cannot be shared."""
        shared, copied = {}, []
        owned = {id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
        for key, theirs in self.module.state_dict(keep_vars=True).items():
            ours = self.weights[key]
            if not isinstance(ours, torch.Tensor):
                continue
            if _fingerprint(ours) == _fingerprint(theirs) and id(theirs) in owned:
                shared[id(theirs)] = ours
                theirs.data = ours.data
            elif isinstance(ours, torch.nn.Parameter):
                copied.append(ours)
            else:
                raise _Unverified(f"the buffer {key} is not laid out as it was verified")
        for module in self.module.modules():
            _substitute(vars(module), shared)
        return copied

    def current_stamp(self) -> list[int]:
        return [*map(_version_of, self.followed), *map(torch.Tensor.data_ptr, self.followed)]

    def follow_weights(self) -> None:
        if self.stamp != self.current_stamp():
            self.module.load_state_dict(self.weights)
            self.stamp = self.current_stamp()

    def take_state(self) -> None:
        for place in self.state:
            ours, theirs = self.shared[place]
            name = place[1]
            if isinstance(ours[name], torch.Tensor) and isinstance(theirs[name], torch.Tensor):
                ours[name] = ours[name].to(theirs[name].device)
            theirs[name] = ours[name]
        self.values = [*map(dict.get, self.holders, self.names)]

    def give_state(self) -> bool:
        """Hand back the attributes that a call rebound. Returns whether there were any."""
        if all(map(operator.is_, map(dict.get, self.holders, self.names), self.values)):
            return False
        for place in self.state:
            ours, theirs = self.shared[place]
            ours[place[1]] = theirs.get(place[1])
        self.values = [*map(dict.get, self.holders, self.names)]
        return True

"""The call model: takes arguments and results apart into leaves with paths, and puts them together again.

Paths are stored, so their form is fixed: `args[0]`, `kwargs['mask']`, `output[1]`, `args[1].layers[0].keys`.
A call may change its arguments, so flatten them after it too: what it did to them is part of its result.
"""

import argparse
import collections
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree


class Structure(NamedTuple):
    """All of a value but its leaves, which stand as None among the children. Equal structures have equal paths."""

    form: str  # "pytree", "built", "object", or "repeat" for a mutable container that was met before
    kind: Any
    keys: tuple = ()  # of the items, which are the first children
    attributes: tuple[str, ...] = ()  # the names of the other children
    context: Any = None
    children: tuple["Structure | None", ...] = ()


def flatten(value: Any) -> tuple[list[Any], Structure | None]:
    """Opens containers, output classes, dataclasses and plain objects such as caches. All else is a leaf."""
    leaves: list[Any] = []
    return leaves, _take_apart(value, leaves, {})


def unflatten(leaves: Iterable[Any], structure: Structure | None) -> Any:
    """A value of that structure, in new containers, around these leaves."""
    return _put_together(structure, iter(leaves), [])


def paths_of(structure: Structure | None, root: str = "output") -> list[str]:
    """A path for each leaf, in the order of `flatten`."""
    if structure is None:
        return [root]
    steps = [f"[{key!r}]" for key in structure.keys] + [f".{name}" for name in structure.attributes]
    pairs = zip(steps, structure.children, strict=True)
    return [path for step, child in pairs for path in paths_of(child, root + step)]


def leaves_by_path(value: Any, root: str = "output") -> dict[str, Any]:
    leaves, structure = flatten(value)
    return dict(zip(paths_of(structure, root), leaves, strict=True))


def arguments_by_path(args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The leaves of a call, in the order of `flatten((args, kwargs))`."""
    leaves, structure = flatten((args, kwargs))
    assert structure is not None
    positional, named = structure.children
    return dict(zip(paths_of(positional, "args") + paths_of(named, "kwargs"), leaves, strict=True))


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    leaves, structure = flatten(value)
    return unflatten([change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], structure)


def open_container(value: Any) -> tuple[Structure | None, list[Any]]:
    """One level of `flatten`: a structure whose leaves are these parts, whatever they hold. None for a leaf."""
    if isinstance(value, (torch.Tensor, int, float, str, types.NoneType)) or (opened := _open(value)) is None:
        return None, []
    parts = list(opened[1])
    return Structure._make((*opened[0], (None,) * len(parts))), parts


def _take_apart(value: Any, leaves: list[Any], met: dict[int, tuple[int, Any]]) -> Structure | None:
    if isinstance(value, (torch.Tensor, int, float, str, types.NoneType)):
        leaves.append(value)
        return None
    if id(value) in met:
        return Structure("repeat", type(value), context=met[id(value)][0])
    if (opened := _open(value)) is None:
        leaves.append(value)
        return None
    fields, parts = opened
    if not isinstance(value, tuple):
        met[id(value)] = len(met), value  # held, so that nothing else takes its id
    return Structure._make((*fields, tuple([_take_apart(part, leaves, met) for part in parts])))


def _open(value: Any) -> tuple[tuple, Iterable[Any]] | None:
    """The fields of its `Structure` but the last, and its parts."""
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size:
        return ("object" if kind is list else "built", kind, tuple(range(len(value))), (), None), value
    if kind is dict:
        return ("object", kind, tuple(value), (), None), value.values()
    is_container = isinstance(value, (tuple, list, dict, collections.deque))
    # Libraries register their caches with pytree only to export them, and paths must not depend on that.
    if not is_container and _is_plain_object(value):
        attributes = _attributes(value)
        return ("object", kind, (), tuple(attributes), None), attributes.values()
    if (node := _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))) is not None:
        parts, context = node.flatten_fn(value)
        keys = value if isinstance(value, dict) and len(value) == len(parts) else range(len(parts))
        return ("pytree", node.type, tuple(keys), (), context), parts
    if isinstance(value, tuple):
        return ("built", kind, tuple(range(len(value))), (), None), value
    if isinstance(value, (collections.UserDict, types.MappingProxyType)):
        return ("built", kind, tuple(value), (), None), value.values()
    if isinstance(value, (list, dict)):
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        is_own_dict = getattr(value, "__dict__", None) is value  # a common way to offer items as attributes
        attributes = {} if is_own_dict else _attributes(value)
        return ("object", kind, tuple(items), tuple(attributes), is_own_dict), [*items.values(), *attributes.values()]
    return None


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all that there is to it. Functions, enums, paths, locks and the like are leaves."""
    kind: Any = type(value)
    if hasattr(kind, "__dataclass_fields__") or kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    if kind.__new__ is not object.__new__ or kind.__hash__ not in (None, object.__hash__):
        return False
    if not kind.__dictoffset__ and not hasattr(kind, "__slots__"):
        return False
    if isinstance(value, collections.UserDict) or str(kind.__module__).partition(".")[0] in sys.stdlib_module_names:
        return False
    return isinstance(value, torch.nn.Module) or not callable(value)


def _attributes(value: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _put_together(structure: Structure | None, leaves: Iterator[Any], made: list[Any]) -> Any:
    if structure is None:
        return next(leaves)
    form, kind, keys, attributes, context, children = structure
    if form == "repeat":
        return made[context]
    # An object exists before its parts do, as they may refer back to it.
    value: Any = kind.__new__(kind) if form == "object" else None
    place = len(made)
    is_tuple = kind is collections.namedtuple or issubclass(kind, tuple)
    if not is_tuple:
        made.append(value)
    parts = [_put_together(child, leaves, made) for child in children]
    if form == "pytree":
        value = _pytree.SUPPORTED_NODES[kind].unflatten_fn(parts, context)
    elif form == "built":
        value = kind(parts if is_tuple else dict(zip(keys, parts, strict=True)))
    else:
        _fill(value, structure, parts)
        for name, part in zip(attributes, parts[len(keys) :], strict=True):
            object.__setattr__(value, name, part)
    if not is_tuple:
        made[place] = value
    return value


def _fill(value: Any, structure: Structure, parts: list[Any]) -> None:
    if isinstance(value, list):
        list.extend(value, parts[: len(structure.keys)])
    elif isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, part in zip(structure.keys, parts, strict=False):
            base.__setitem__(value, key, part)
        if structure.context:
            value.__dict__ = value

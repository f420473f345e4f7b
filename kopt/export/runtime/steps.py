"""Steps around the fast path that only some tasks need. Each takes the guard, the call and `run`."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _Unverified
from kopt.export.runtime.flatten import flatten, paths_of, unflatten
from kopt.export.runtime.precision import with_tf32
from kopt.export.runtime.watch import _dict_version


def _contiguous_result(guard: Any, call: _Call, run: Callable) -> Callable:
    """As the original's is, so that callers can go on using `.view` on it."""
    return lambda *given: run(*given).contiguous()


def _contiguous_parts(*wanted: str) -> Callable:
    """These parts of the result are contiguous, as the original's are, so that callers can use `.view` on them."""

    def lay_out(result: Any) -> Any:
        leaves, structure = flatten(result)
        if all(leaf.is_contiguous() for leaf in leaves if isinstance(leaf, torch.Tensor)):
            return result
        pairs = zip(paths_of(structure), leaves, strict=True)
        laid_out = [leaf.contiguous() if path in wanted else leaf for path, leaf in pairs]
        return result if all(map(operator.is_, laid_out, leaves)) else unflatten(laid_out, structure)

    return lambda guard, call, run: lambda *given: lay_out(run(*given))


def _tf32(guard: Any, call: _Call, run: Callable) -> Callable:
    return with_tf32(run)


def _same_inputs(same: dict[str, str]) -> Callable:
    """Each of these inputs was verified only as the very tensor that another one is."""

    def step(guard: Any, call: _Call, run: Callable) -> Callable:
        def checked(tensors: list, *given: Any) -> Any:
            for path, first in same.items():
                if tensors[call.places[path]].data_ptr() != tensors[call.places[first]].data_ptr():
                    raise _Unverified("arguments", f"{path} was verified only as the same tensor as {first}")
            return run(tensors, *given)

        return checked

    return step


def _index_bounds(guard: Any, call: _Call, run: Callable) -> Callable:
    """Kernels that go ahead of the check must not stop the device for an index that a change has made valid."""
    modules = dict(guard.module.named_modules())
    paths = [f"{path}." for path, part in modules.items() if {"num_embeddings", "ignore_index"} & vars(part).keys()]
    above = [part for path, part in modules.items() if not path or any(each.startswith(f"{path}.") for each in paths)]
    tables = [table for part in above for table in (vars(part), part._modules)]
    versions = [*map(_dict_version, tables)]

    def checked(*given: Any) -> Any:
        if (now := [*map(_dict_version, tables)]) != versions:
            guard.check()
            versions[:] = now
        return run(*given)

    return checked

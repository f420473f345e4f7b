"""The guard of a candidate that has not been audited. It does an exported file's work, so the two take equal time."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Unverified
from kopt.export.runtime.guard import Verified
from kopt.export.runtime.module_guard import with_guard
from kopt.export.runtime.nested import _NestedCall
from kopt.export.runtime.steps import _index_bounds, _same_inputs
from kopt.export.runtime.survey import _Survey
from kopt.export.runtime.writes import _apart


class _CallOfAny:
    """Matches a call to the first of these variants that has such inputs."""

    outline = staticmethod(_NestedCall.outline)

    def __init__(self, variants: tuple) -> None:
        self.variants = variants

    def __call__(self, signature: Any, inputs: Any, ranges: Any, args: tuple, kwargs: dict[str, Any]) -> _NestedCall:
        for variant in self.variants[:-1]:
            with contextlib.suppress(_Unverified):
                return _NestedCall(signature, variant.inputs, variant.ranges, args, kwargs)
        return _NestedCall(signature, self.variants[-1].inputs, self.variants[-1].ranges, args, kwargs)


_reached: dict[Any, tuple[set[str], set[str], bool]] = {}  # by the original's `forward`


class _Resurvey(_Survey):
    """Every knob variant defines the original again. Starting from what the last one reached leaves a single pass."""

    def __init__(self, root: Any, kind: Any, *rest: Any) -> None:
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        if (key := (kind.__qualname__, code)) in _reached:
            self.names, self.mentioned, self.reads_any_name = _reached[key]
        super().__init__(root, kind, *rest)
        _reached[key] = self.names, self.mentioned, self.reads_any_name


def _covered_by(*variants: Any) -> Verified:
    """The calls that they say they serve. The guard follows the module's weights, and trusts its settings."""
    first = variants[0]
    same, writes = getattr(first, "same", {}), {path for each in variants for path in getattr(each, "writes", ())}
    types = {layout[0] for layout in first.inputs.values() if isinstance(layout, tuple)}
    has_indices = first.device == "cuda" and not types.isdisjoint({torch.int32, torch.int64})
    around = [_apart(*same)] * bool(writes) + [_same_inputs(same)] * bool(same) + [_index_bounds] * has_indices
    modes = getattr(first, "modes", None)
    return Verified(first.device, {}, "", None, _CallOfAny(variants), (*around,), writes, modes, reader=_Resurvey)


def guarded(*variants: Any) -> Callable:
    """Decorates `class ModelNew(Model)`. A call goes to the first variant that covers it, or else to the original."""
    own = {"guard_type": variants[0].guard_for(variants)} if hasattr(variants[0], "guard_for") else {}
    return with_guard(_covered_by(*variants), *variants, **own)

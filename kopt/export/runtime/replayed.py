"""Graph replay of functions with any arguments and results."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kopt.export.runtime.flatten import arguments_by_path, flatten, unflatten
from kopt.export.runtime.nested import _NestedCall
from kopt.export.runtime.replay import Replay


def _hollow(value: Any) -> tuple[list[torch.Tensor], Callable[[Sequence], Any]]:
    """Its tensors, and what builds its like around others."""
    if isinstance(value, torch.Tensor):
        return [value], operator.itemgetter(0)
    leaves, structure = flatten(value)
    rest = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def build(tensors: Sequence) -> Any:
        given = iter(tensors)
        return unflatten([next(given) if leaf is torch.Tensor else leaf for leaf in rest], structure)

    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)], build


class _FlatCall:
    """Calls of one form, as a function from their tensors to their result's tensors, which `build_result` takes."""

    def __init__(self, function: Callable, args: tuple, kwargs: dict[str, Any], written: Collection[str]) -> None:
        self.function = function
        self.build_call = _hollow((args, kwargs))[1]
        paths = [path for path, leaf in arguments_by_path(args, kwargs).items() if isinstance(leaf, torch.Tensor)]
        self.written = {place for place, path in enumerate(paths) if path in written}
        self.is_warm = False

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = self.build_call(tensors)
        outputs, self.build_result = _hollow(self.function(*args, **kwargs))
        return outputs

    def run(self, replay: Replay, tensors: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        if replay.failure:
            return self.function(*args, **kwargs)
        if self.is_warm:
            if self.written and len({tensor.untyped_storage().data_ptr() for tensor in tensors}) < len(tensors):
                return self.function(*args, **kwargs)  # copies of the inputs would not overlap as they may
            outputs = replay.run(self, self, tensors, self.written)
            return self.build_result(outputs)
        # The first call is on the caller's own arguments, and shows what the function does to them.
        before, versions = flatten((args, kwargs)), [each.is_inference() or each._version for each in tensors]
        result = self.function(*args, **kwargs)
        after = flatten((args, kwargs))
        if before[1] != after[1] or not all(map(operator.is_, before[0], after[0])):
            replay.failure = "it changes the objects that it is given"
        now = [each.is_inference() or each._version for each in tensors]
        self.written |= {place for place, version in enumerate(versions) if now[place] != version}
        self.is_warm = True
        replay.note_call(self, self, tensors, self.written)
        return result


class replayed:
    """`function`, from CUDA graphs: a drop-in that needs no gradients and whose other tensors stay where they are.

    The first call of each form runs as usual. `written` are the paths of the inputs that kernels change, such as
    "args[0]". If a recording fails, `failure` says why, and all calls run as usual.
    """

    def __init__(self, function: Callable, written: Collection[str] = ()) -> None:
        self.function, self.written = function, written
        self.forms: dict[tuple, _FlatCall] = {}
        self.replay: Any = None

    def __reduce__(self) -> tuple:
        return replayed, (self.function, self.written)  # a copy has other weights, so it records graphs of its own

    @property
    def failure(self) -> str:
        return self.replay.failure if self.replay else ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key, tensors = _NestedCall.outline(args, kwargs)
        layouts = [(t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.is_inference()) for t in tensors]
        key = key, torch.is_inference_mode_enabled(), *layouts
        form = self.forms.get(key)
        if form is None:
            self.replay = self.replay or Replay(tensors[0].device if tensors else torch.empty(0, device="cuda").device)
            form = self.forms[key] = _FlatCall(self.function, args, kwargs, self.written)
            # Nothing counts the writes to an inference tensor.
            form.written |= {place for place, each in enumerate(tensors) if each.is_inference()}
        return form.run(self.replay, tensors, args, kwargs)

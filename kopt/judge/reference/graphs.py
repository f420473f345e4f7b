"""A baseline replayed from a CUDA graph, at one shape."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from kopt.export.runtime.flatten import flatten, map_tensors
from kopt.export.runtime.replayed import replayed
from kopt.judge.reference.compilers import Call
from kopt.judge.task.state import carried_state
from kopt.judge.task.step import COTANGENTS, forget_accumulators
from kopt.judge.task.values import Inputs, Stepped
from kopt.judge.task.variation import is_integral


class GraphBaseline:
    """The exported files' own replay, less their look at each call's form, which a user with one shape would skip."""

    def __init__(self, call: Call, model: nn.Module, inputs: Inputs, written: Collection[str]) -> None:
        """`call` has run at this shape. Raises `RuntimeError` if it cannot be replayed."""
        _refuse_host_syncs(call, inputs.copy())
        # A count of a cache's positions would run past its end.
        changed = [place for place, label in enumerate(inputs.labels()) if label in written]
        self._counts = {at: inputs.tensors[at].clone() for at in changed if is_integral(inputs.tensors[at])}
        self._held: list[dict[str, Tensor]] = []

        def holding_state(*args: Any, **kwargs: Any) -> Any:
            # A graph goes on using these tensors, even when the module binds its attributes to new ones.
            self._held.append(carried_state(model))
            if COTANGENTS in kwargs:
                forget_accumulators([*model.parameters(), *flatten((args, kwargs))[0]])
            result = call(*args, **kwargs)
            # A training loop that is captured whole reads its gradients where they are, and pays for no copy.
            return map_tensors(Tensor.detach, result.result) if isinstance(result, Stepped) else result

        recorder = replayed(holding_state, written)
        args, kwargs = inputs.arguments()
        recorder(*args, **kwargs)
        self._form, self._replay = next(iter(recorder.forms.values())), recorder.replay
        self._is_flat = kwargs.keys() <= {COTANGENTS} and all(isinstance(arg, Tensor) for arg in args)
        self.record_on(inputs)

    def record_on(self, inputs: Inputs) -> None:
        """So that timed calls on these very tensors neither record nor copy them."""
        args, kwargs = inputs.arguments()
        key = self._form, tuple(map(Tensor.data_ptr, self._tensors(args, kwargs)))
        for _ in range(2):  # addresses must be seen to repeat
            if key not in self._replay.graphs and not self._replay.failure:
                self._replay.graphs.clear()
                for place, start in self._counts.items():
                    inputs.tensors[place].copy_(start)
                self(*args, **kwargs)
        if self._replay.failure:
            raise RuntimeError(self._replay.failure)

    def record_again(self, inputs: Inputs) -> None:
        self._replay.graphs.clear()
        self.record_on(inputs)

    def _tensors(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._is_flat:
            return (*args, *kwargs[COTANGENTS].values()) if kwargs else args
        return [leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        form = self._form
        outputs = self._replay.run(form, form, self._tensors(args, kwargs), form.written)
        return form.build_result(outputs)


def _refuse_host_syncs(call: Call, inputs: Inputs) -> None:
    """An ordinary call that raises does no harm, while a capture that fails has to be cleaned up after."""
    args, kwargs = inputs.arguments()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(*args, **kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")

"""Shape inference on fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def infer(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of a call on fake tensors, with the strides that the real device would give."""
    if target in RECURRENT:
        return _recurrent(*args, **kwargs)
    with torch.no_grad(), _ExpandComposites():
        return target(*args, **kwargs)


class _ExpandComposites(TorchDispatchMode):
    """Left whole, a composite operator runs on the meta device, which knows nothing of the real one's layouts."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def _recurrent(
    sequence: torch.Tensor,
    state: Any,
    weights: Any,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """PyTorch's own inference walks through every step of every layer."""
    states = list(state) if isinstance(state, list | tuple) else [state]
    steps_first = sequence.transpose(0, 1) if batch_first else sequence
    output = sequence.new_empty((*steps_first.shape[:2], states[0].shape[-1] * (2 if bidirectional else 1)))
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)

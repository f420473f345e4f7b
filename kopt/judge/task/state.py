"""The tensors that a module carries from call to call."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from kopt.judge.task.copies import copy_module


def saved_state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def carried_state(model: nn.Module) -> dict[str, Tensor]:
    """The `state_dict`, and also unsaved buffers and plain tensor attributes."""
    loose = {
        f"{prefix}.{name}".lstrip("."): value.detach()
        for prefix, module in model.named_modules()
        for name, value in (*vars(module).items(), *module._buffers.items())
        if isinstance(value, Tensor)
    }
    return loose | saved_state(model)


def write_weights(state: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Into a module's `state_dict`, a tensor at a time. Loading that into the module then runs its hooks."""
    for name in weights:
        state[name].copy_(weights[name])


def restore(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Put back what calls have changed. Names that the model lacks are passed over."""
    modules = dict(model.named_modules())
    for path, value in values.items():
        prefix, _, name = path.rpartition(".")
        current = getattr(modules.get(prefix), name, None)
        if not isinstance(current, Tensor):
            continue
        if name in vars(modules[prefix]) or current.shape != value.shape:
            setattr(modules[prefix], name, value.clone())  # the old one may be an earlier call's result
        else:
            current.data.copy_(value)


def twin(model: nn.Module) -> nn.Module:
    """A copy with state of its own, on the same parameters."""
    return copy_module(model, {id(parameter): parameter for parameter in model.parameters()})

"""Small helpers of generated candidates."""

from collections.abc import Callable
from typing import Any

import torch


def _fits(tensor: Any, shape: tuple, stride: tuple, dtype: torch.dtype, device_type: str) -> bool:
    """Whether the kernels were generated for such a tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.shape != shape or tensor.dtype != dtype:
        return False
    return tensor.stride() == stride and (tensor.is_cuda if device_type == "cuda" else tensor.is_cpu)


def _exists(read: Callable) -> bool:
    """Whether an attribute that the first call creates is there yet."""
    try:
        read()
    except (AttributeError, LookupError, TypeError):
        return False
    return True


def _strided(tensor: torch.Tensor, stride: tuple) -> torch.Tensor:
    """The same values with these strides, copied only if they differ."""
    if tensor.stride() == stride:
        return tensor
    if all(size == 1 or has == wants for size, has, wants in zip(tensor.shape, tensor.stride(), stride, strict=True)):
        return tensor.as_strided(tensor.shape, stride)
    distinct = tensor[tuple(slice(None) if step else slice(1) for step in stride)]
    copy = torch.empty_strided(distinct.shape, stride, dtype=tensor.dtype, device=tensor.device).copy_(distinct)
    return copy.as_strided(tensor.shape, stride)


def _view(tensor: torch.Tensor, shape: tuple, stride: tuple, offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)


def _blocks(size: int, block: int) -> int:
    return (size + block - 1) // block


def _folded(x_blocks: int, y_blocks: int) -> tuple:
    """A grid's second axis ends at 65535, so the rest goes into the third."""
    layers = (y_blocks + 65534) // 65535
    return x_blocks, (y_blocks + layers - 1) // layers, layers


def _specialise(module: torch.nn.Module, mixin: type) -> None:
    """Give a submodule a new forward pass, in front of its own."""
    module.__class__ = type(type(module).__name__, (mixin, type(module)), {})
    module._set_up()


class _Prepared:
    """Values that depend only on weights. Each is computed again when one of its weights is replaced or updated."""

    def __init__(self) -> None:
        self.entries: dict = {}

    def __reduce__(self) -> tuple:
        return _Prepared, ()

    def __call__(self, name: str, prepare: Callable, device: torch.device, *weights: torch.Tensor) -> Any:
        if any(weight.is_inference() for weight in weights):  # these do not count their updates
            return prepare(device, *weights)
        stamp = [device, *((id(weight), weight.data_ptr(), weight._version) for weight in weights)]
        entry = self.entries.get(name)
        if entry is None or entry[0] != stamp:
            with torch.inference_mode(False), torch.no_grad():
                # Holding the weights and their memory keeps others from taking their ids and addresses.
                held = [(weight, weight.detach()) for weight in weights]
                entry = self.entries[name] = (stamp, prepare(device, *weights), held)
        return entry[1]

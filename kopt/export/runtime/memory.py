"""Tensors that are made without the dispatcher, or on memory that is another's."""

from collections.abc import Callable

import torch


def _allocator(device: torch.device) -> Callable[[tuple, tuple, torch.dtype], torch.Tensor]:
    """`empty_strided(shape, stride, dtype)` on that device, for as long as the current one stays."""
    if device.type == "cpu" or device.index == torch._C._cuda_getDevice():
        return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # it takes a third of the time
    return lambda shape, stride, dtype: torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A view with a storage of its own, which does not keep the memory from other uses."""
    if not tensor.numel():
        return tensor
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())

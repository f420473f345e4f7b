"""Small helpers of generated candidates."""

import torch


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


class _Renamed:
    """Weights under the names that a region's first use gives them. Only those that are read count as read."""

    def __init__(self, weights: dict, paths: dict) -> None:
        self.weights, self.paths = weights, paths

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.weights[self.paths[name]]

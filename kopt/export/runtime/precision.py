"""Runs a function with the precision and the library options that it was timed with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.export.runtime.flatten import flatten, unflatten


def with_autocast(function: Callable, device_type: str, dtype: torch.dtype, results: Sequence[torch.dtype]) -> Callable:
    """`results` are the types that its result's tensors have without autocast, and they keep them."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype, cache_enabled=False):
            result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return result.to(results[0])
        leaves, structure = flatten(result)
        types = iter(results)
        return unflatten([leaf.to(next(types)) if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

    return call


def with_tf32(function: Callable) -> Callable:
    matmul = torch.backends.cuda.matmul

    def call(*args: Any, **kwargs: Any) -> Any:
        if (before := matmul.fp32_precision) == "tf32":
            return function(*args, **kwargs)
        matmul.allow_tf32 = True
        try:
            return function(*args, **kwargs)
        finally:
            matmul.allow_tf32 = False
            matmul.fp32_precision = before

    return call


def with_cudnn_benchmark(function: Callable) -> Callable:
    def call(*args: Any, **kwargs: Any) -> Any:
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            return function(*args, **kwargs)
        finally:
            torch.backends.cudnn.benchmark = before

    return call


def with_attention(function: Callable, first: str) -> Callable:
    """Attention tries the backend of this name before the others."""
    names = dict.fromkeys([first, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
    backends = [getattr(SDPBackend, name) for name in names]

    def call(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(backends, set_priority=True):
            return function(*args, **kwargs)

    return call

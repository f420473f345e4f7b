"""Makes a task's own code build its tensors on the target, whichever device its author had."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


class _Redirect(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(self.device)
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device) and "cuda" in str(args[1]):
            args = (args[0], self.device, *args[2:])
        if kwargs.get("device") is not None and (func is not Tensor.to or "cuda" in str(kwargs["device"])):
            kwargs["device"] = self.device
        return func(*args, **kwargs)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    no_sync = nullcontext() if device.type == "cuda" else mock.patch.object(torch.cuda, "synchronize", lambda *_: None)
    with device, _Redirect(device), no_sync:
        yield


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


class Seeded(NamedTuple):
    """Unpickled, it seeds the generators and becomes its arguments. Those are unpickled just before every call."""

    seed: int
    arguments: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _after_seeding, (self.seed, self.arguments)


def _after_seeding(seed: int, arguments: Any) -> Any:
    seed_everything(seed)
    return arguments


def build_on(device: torch.device, seed: int, build: Callable[[], T]) -> T:
    """Inputs of gigabytes take milliseconds on a GPU. Code that needs the host (numpy, a CPU generator) gets it."""
    try:
        seed_everything(seed)
        with on_device(device):
            return build()
    except (RuntimeError, TypeError) as error:
        if device.type != "cuda" or isinstance(error, torch.OutOfMemoryError):
            raise
    seed_everything(seed)
    return build()

"""Poisons new buffers and guards their edges, so that unwritten elements and stray writes show."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kopt.judge.task.loading import Rejection
from kopt.judge.task.values import extent, span
from kopt.records import Reason

aten = torch.ops.aten
UNSET = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
_FILLED = {aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones, aten.clone}
_FILLED |= {aten.full, aten.full_like, aten.new_full}

_EDGE_BYTES = 16 * 1024
# A wrong index into an operator's input lands whole rows away, far beyond a narrow edge.
_WIDE_EDGE_IN_SIZES, _WIDEST_EDGE_BYTES = 256, 2**23
NAN_BYTE = 0xFF  # NaN in every floating-point type, and -1 in integers
_SMALL_FLOAT_BYTE = 0x3C


def is_capturing() -> bool:
    """Whatever is queued now would become part of the candidate's CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@dataclass
class _Guarded:
    edges: Tensor
    inner: StorageWeakRef
    edge_byte: int
    label: str


class RedZones(TorchDispatchMode):
    """While it is active, every new buffer lies between two edges of known bytes.

    With `finite`, floats start small and integers at zero: a product with zero then hides them, as it would hide any
    real value, and they are safe as indices.
    """

    filled = _FILLED

    def __init__(self, device: torch.device, *, finite: bool = False, wide_inputs: bool = False) -> None:
        super().__init__()
        self._device = device
        self._finite = finite
        self._wide_inputs = wide_inputs
        self._live: list[_Guarded] = []
        self._verdicts: list[tuple[Tensor, str]] = []

    def allocate(self, shape: Any, stride: Any, dtype: torch.dtype, label: str, edge_byte: int | None = None) -> Tensor:
        """An input comes with its `edge_byte`."""
        size, width = extent(shape, stride) * dtype.itemsize, _EDGE_BYTES
        if edge_byte is None:
            # Each buffer has its own, or a copy from one edge to another would go unseen.
            edge_byte = 0x81 + (len(self._live) + len(self._verdicts)) % 0x3F
        elif self._wide_inputs:
            width += min(_WIDE_EDGE_IN_SIZES * size, _WIDEST_EDGE_BYTES) // _EDGE_BYTES * _EDGE_BYTES
        whole = torch.empty(size + 2 * width, dtype=torch.uint8, device=self._device)
        edges = torch.as_strided(whole, (2, width), (size + width, 1)).fill_(edge_byte)
        # A storage of its own, so that the tensor starts at offset zero as any new one does.
        storage = whole.untyped_storage()[width : width + size]
        self._live.append(_Guarded(edges, StorageWeakRef(storage), edge_byte, label))
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, shape, stride)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = func.overloadpacket
        if (kind not in UNSET and kind not in self.filled) or func._schema.is_mutable or is_capturing():
            return func(*args, **(kwargs or {}))
        self._retire(everything=False)
        kwargs = kwargs or {}
        device = kwargs.get("device") or (args[0].device if isinstance(args[0], Tensor) else torch.device("cpu"))
        if device.type != self._device.type or kwargs.get("pin_memory"):
            return func(*args, **kwargs)
        # Of an empty buffer only the layout is wanted, and it may be gigabytes.
        made = func(*args, **(kwargs | {"device": torch.device("meta")} if kind in UNSET else kwargs))
        if type(made) is not Tensor or made.layout != torch.strided or made.numel() == 0:
            return made if kind in self.filled else func(*args, **kwargs)
        shape, stride, dtype = tuple(made.shape), made.stride(), made.dtype
        guarded = self.allocate(shape, stride, dtype, f"a buffer of shape {shape} from {kind.__name__}")
        if kind in self.filled:
            span(guarded).copy_(span(made))
        else:
            finite_byte = _SMALL_FLOAT_BYTE if dtype.is_floating_point else 0
            span(guarded).view(torch.uint8).fill_(finite_byte if self._finite else NAN_BYTE)
        return guarded

    def _retire(self, *, everything: bool) -> None:
        """Check and let go of the buffers that the candidate has dropped, so that memory stays as it would be."""
        kept = []
        for guarded in self._live:
            if everything or guarded.inner.expired():
                self._verdicts.append(((guarded.edges != guarded.edge_byte).any(dim=1), guarded.label))
            else:
                kept.append(guarded)
        self._live = kept

    def check(self) -> None:
        with _disable_current_modes():
            self._retire(everything=True)
        verdicts, self._verdicts = self._verdicts, []
        touched = torch.stack([edges for edges, _ in verdicts]).tolist() if verdicts else []
        for (before, after), (_, label) in zip(touched, verdicts, strict=True):
            if before or after:
                where = "past the end" if after else "before the start"
                raise Rejection(Reason.OUT_OF_BOUNDS, f"A kernel wrote {where} of {label}. Mask every store.")

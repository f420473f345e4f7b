"""Takes the tensors out of arguments and results, and looks at their memory."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from kopt.errors import InputError
from kopt.export.runtime.flatten import arguments_by_path, leaves_by_path
from kopt.records import TensorSpec

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """A call's arguments as a flat list of tensors, and a pickle of all that surrounds them."""

    frame: bytes
    tensors: list[Tensor]

    @classmethod
    def of(cls, arguments: Arguments) -> Inputs:
        tensors: dict[int, Tensor] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Tensor):
                    return None
                tensors.setdefault(id(value), value)
                return list(tensors).index(id(value))

        frame = io.BytesIO()
        Pickler(frame).dump(arguments)
        found = [tensor.detach() for tensor in tensors.values()]
        tensors.clear()  # the class is part of a cycle, and would keep gigabytes alive until a collection
        return cls(frame.getvalue(), found)

    def arguments(self) -> Arguments:
        unpickler = _Unpickler(io.BytesIO(self.frame))
        unpickler.tensors = self.tensors
        return unpickler.load()

    def holding(self, tensors: Sequence[Tensor]) -> Inputs:
        return Inputs(self.frame, list(tensors))

    def copy(self) -> Inputs:
        return self.holding([copy_of(tensor) for tensor in self.tensors])

    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec_of(path, leaf) for path, leaf in arguments_by_path(*self.arguments()).items())

    def labels(self) -> list[str]:
        paths = {id(value): path for path, value in arguments_by_path(*self.arguments()).items()}
        return [paths.get(id(tensor), f"input tensor {index}") for index, tensor in enumerate(self.tensors)]


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]


class Stepped(NamedTuple):
    """What a training step gives."""

    result: Any
    gradients: dict[str, Tensor | None]  # by their paths among the results


def results_by_path(result: Any) -> dict[str, Any]:
    return leaves_by_path(result.result) | result.gradients if isinstance(result, Stepped) else leaves_by_path(result)


def result_leaves(result: Any) -> list[tuple[str, Any]]:
    """Python floats become tensors, to be compared within a tolerance like any other."""
    return [(path, as_result(leaf)) for path, leaf in results_by_path(result).items()]


class Effects:
    """What a call does to its arguments, other than writing into their tensors."""

    REMOVED = "<removed>"

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._before = {path: _mark(leaf) for path, leaf in arguments_by_path(*arguments).items()}

    def leaves(self) -> list[tuple[str, Any]]:
        """Those that are new, replaced or gone."""
        before, after = self._before, arguments_by_path(*self._arguments)
        changed = dict.fromkeys(before.keys() - after.keys(), self.REMOVED)
        for path, leaf in after.items():
            old, new = before.get(path), _mark(leaf)
            if old is not new and not (isinstance(old, str) and isinstance(new, str) and old == new):
                changed[path] = as_result(leaf)
        return list(changed.items())


def _mark(leaf: Any) -> Tensor | str:
    return leaf if isinstance(leaf, Tensor) else repr(leaf)


def as_result(leaf: Any) -> Any:
    return torch.tensor(leaf) if isinstance(leaf, float) else leaf


def require_dense(tensor: Tensor, label: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InputError(f"{label} is sparse, nested or quantised; kopt takes dense tensors")


def container_of(result: Any) -> str:
    result = result.result if isinstance(result, Stepped) else result
    kinds = {Tensor: "tensor", tuple: "tuple", list: "list", dict: "dict"}
    return next((name for kind, name in kinds.items() if isinstance(result, kind)), type(result).__name__)


def spec_of(path: str, value: Any) -> TensorSpec:
    if isinstance(value, Tensor):
        return TensorSpec(path, str(value.dtype).removeprefix("torch."), tuple(value.shape), tuple(value.stride()))
    # An object in a result may print its address or its tensors, which differ between two right answers.
    plain = not path.startswith("output") or value is None or isinstance(value, bool | int | str | torch.dtype)
    return TensorSpec(path, value=repr(value) if plain else f"<{type(value).__name__}>")


def dtype_of(spec: TensorSpec) -> torch.dtype:
    return getattr(torch, str(spec.dtype))


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def span(tensor: Tensor) -> Tensor:
    """The stretch of memory under a tensor, as a flat view."""
    return torch.as_strided(tensor, (extent(tensor.shape, tensor.stride()),), (1,))


def copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same strides, even where `clone` would close gaps."""
    return torch.as_strided(span(tensor).clone(), tensor.shape, tensor.stride())


def without_repeats(tensor: Tensor) -> Tensor:
    """A view in which expanded axes have one element, so that it can be written to."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def flat(tensor: Tensor) -> Tensor:
    """The elements in logical order."""
    return span(tensor.contiguous())


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Equality under which NaN equals itself."""
    alike = one.shape == other.shape and one.dtype == other.dtype
    return alike and torch.equal(_words(flat(one)), _words(flat(other.to(one.device))))


def checksum(tensor: Tensor) -> Tensor:
    """A sum of the bits, left on the device: it is queued behind the caller's stream and waits for nothing else."""
    words = _words(span(tensor))
    return words.sum(dtype=words.dtype)


def _words(elements: Tensor) -> Tensor:
    kinds = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    return elements.view(kinds.get(elements.element_size(), torch.int64))


def sample(tensor: Tensor, count: int = 4096) -> Tensor:
    """Evenly spread elements of its memory. The step is odd, so that it does not keep to one column."""
    memory = span(tensor)
    return memory[:: memory.numel() // count | 1]


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(min(tensor.numel(), extent(tensor.shape, tensor.stride())) * tensor.element_size() for tensor in tensors)


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()

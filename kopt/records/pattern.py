"""What saved kernels need in order to find their computation in a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kopt.records.signature import TensorSpec
from kopt.records.workload import Range


@dataclass(frozen=True)
class Pattern:
    """A run of calls in one of Dynamo's graphs. Sizes and numbers are Python expressions of the ranges.

    Another run is the same computation at given sizes if it has this skeleton, and its numbers have the same values.
    """

    skeleton: str  # a digest of the calls, their order and their types, with a hole for every number
    numbers: str  # what fills the holes, parted by ";"
    ranges: tuple[Range, ...]
    inputs: tuple[TensorSpec, ...]  # in the order of first use; each path is the task's
    weights: tuple[int, ...]  # places among the inputs, like the next two
    buffers: tuple[int, ...]
    written: tuple[int, ...]  # those that its calls visibly change
    outputs: tuple[TensorSpec, ...]
    output_steps: tuple[int, ...]  # which call gives each
    conditions: tuple[str, ...] = ()  # on the sizes, beyond the ranges


@dataclass(frozen=True)
class Binding:
    """How a bundle is applied to a model."""

    # What its task was: a task file's own `Model`, a live module or function, or the pattern written out.
    subject: Literal["file", "module", "function", "graph"] = "file"
    entries: tuple[str, ...] = ("",)  # the submodules whose calls it serves, by path
    pattern: Pattern | None = None
    left_alone: tuple[str, ...] = ()  # the skeletons of the model's other graphs, which got no kernels

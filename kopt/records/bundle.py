"""A winner as data. The exported files, saved kernels and the library are all made from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from kopt.records.digests import digest
from kopt.records.pattern import Binding
from kopt.records.task import Precision, TaskInfo, TaskKind
from kopt.records.trial import Measurement
from kopt.records.workload import Range

# The module from which a variant's source imports what it takes from the task, such as `Model`.
ORIGINAL = "kopt_original"


@dataclass(frozen=True)
class Key:
    """What makes a winner reusable. No path, task name or weight's value is a part of it."""

    computation: str  # a digest of the traced graph, or else of the code
    signature: str  # a digest of the arguments and their ranges, the weights' layouts, the mode and the precision
    target: str  # "cpu", or a GPU's generation, such as "sm_90"

    @property
    def digest(self) -> str:
        return digest(f"{self.computation} {self.signature} {self.target}")


@dataclass(frozen=True)
class Variant:
    """What serves one part of the ranges: a candidate's `source`, or else a `baseline`."""

    bounds: tuple[Range, ...] = ()  # a range that is not among them is served whole
    source: str | None = None  # the candidate without its copy of the task, with its knob values in place
    baseline: str | None = None
    origin: str = ""
    llm: str | None = None  # the one that wrote it, or wrote what it was tuned from
    knobs: dict[str, int | float | str] = field(default_factory=dict)  # by the tuner's ids
    audit: Measurement | None = None  # of a file that held it alone, where there was one

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(bound.low <= sizes[bound.name] <= bound.high for bound in self.bounds)


@dataclass(frozen=True)
class Bundle:
    key: Key
    name: str  # the task's, for people
    kind: TaskKind
    entry: str  # what each variant's source defines: `ModelNew`, or an operator's function
    precision: Precision
    info: TaskInfo  # the device, the signature and its ranges
    operations: dict[str, int]  # how often the original calls each, by which similar tasks are found
    variants: tuple[Variant, ...]  # the first that holds a call's sizes serves it, and the last holds them all
    audit: Measurement | None = None  # of the file that holds all of them
    binding: Binding = field(default_factory=Binding)
    original: str | None = None  # the binding's pattern, written out as a `Model`
    backward: bool = False  # whether it was verified with its gradients

    @property
    def winners(self) -> tuple[Variant, ...]:
        """The variants that are no baseline."""
        return tuple(variant for variant in self.variants if variant.source is not None)

    def variant_at(self, sizes: Mapping[str, int]) -> Variant:
        """For sizes within the workload's ranges."""
        return next(variant for variant in self.variants if variant.holds(sizes))

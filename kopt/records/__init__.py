"""The records that every layer shares. They are frozen, and cross process borders as JSON."""

from kopt.records.briefing import Briefing, HotRegion
from kopt.records.bundle import Bundle, Key, Variant
from kopt.records.device import Device
from kopt.records.digests import digest
from kopt.records.llm import Reply, Request, Usage
from kopt.records.signature import Size, TensorSpec, size_at
from kopt.records.task import Mode, Precision, Task, TaskInfo, TaskKind
from kopt.records.trial import (
    Candidate,
    Failure,
    KernelUse,
    Measurement,
    PointTiming,
    Profile,
    Reason,
    Seed,
    Standing,
    Trial,
)
from kopt.records.workload import Point, Range, Region, Sizes, Workload, geometric_mean

__all__ = [
    "Briefing",
    "Bundle",
    "Candidate",
    "Device",
    "Failure",
    "HotRegion",
    "KernelUse",
    "Key",
    "Measurement",
    "Mode",
    "Point",
    "PointTiming",
    "Precision",
    "Profile",
    "Range",
    "Reason",
    "Region",
    "Reply",
    "Request",
    "Seed",
    "Size",
    "Sizes",
    "Standing",
    "Task",
    "TaskInfo",
    "TaskKind",
    "TensorSpec",
    "Trial",
    "Usage",
    "Variant",
    "Workload",
    "digest",
    "geometric_mean",
    "size_at",
]

"""The records that every layer shares. They are frozen, and cross process borders as JSON."""

from kopt.records.device import Device
from kopt.records.digests import digest
from kopt.records.llm import Reply, Request, Usage
from kopt.records.signature import ValueSpec
from kopt.records.task import Mode, Precision, Task, TaskInfo, TaskKind
from kopt.records.trial import Candidate, Failure, KernelUse, Measurement, Profile, Reason, Seed, Trial

__all__ = [
    "Candidate",
    "Device",
    "Failure",
    "KernelUse",
    "Measurement",
    "Mode",
    "Precision",
    "Profile",
    "Reason",
    "Reply",
    "Request",
    "Seed",
    "Task",
    "TaskInfo",
    "TaskKind",
    "Trial",
    "Usage",
    "ValueSpec",
    "digest",
]

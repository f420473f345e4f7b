"""A campaign's record: one SQLite file, written by one run and read by anyone."""

from kopt.store.files import write_atomically
from kopt.store.reader import CampaignReader, TaskReader, read_campaign
from kopt.store.records import (
    Audit,
    Generation,
    Loads,
    Part,
    Payoff,
    Run,
    Spend,
    StageLoad,
    StageRecord,
    TaskRecord,
    TaskStatus,
    TrialCounts,
    Winner,
)
from kopt.store.schema import DATABASE

__all__ = [
    "DATABASE",
    "Audit",
    "CampaignReader",
    "Generation",
    "Loads",
    "Part",
    "Payoff",
    "Run",
    "Spend",
    "StageLoad",
    "StageRecord",
    "TaskReader",
    "TaskRecord",
    "TaskStatus",
    "TrialCounts",
    "Winner",
    "read_campaign",
    "write_atomically",
]

"""Which work comes first when there are too few cores for all of it."""

from enum import IntEnum


class Urgency(IntEnum):
    """As nice values."""

    FIRST = 0  # set-up, baselines, judging, each plan's best seed, and LLMs' candidates
    LATER_SEEDS = 5
    TUNING = 10
    TRAILING_SEEDS = 15  # the rest of a plan whose best is far behind another's

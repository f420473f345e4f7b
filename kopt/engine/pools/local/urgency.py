"""Which work comes first when there are too few cores for all of it."""

from enum import IntEnum


class Urgency(IntEnum):
    """As nice values. Referees and runners stay at 0: one that waits for a core may hold the GPU driver's lock."""

    FIRST = 4  # each plan's best seed, and LLMs' candidates
    LATER_SEEDS = 9
    TUNING = 14
    TRAILING_SEEDS = 19  # the rest of a plan whose best is far behind another's

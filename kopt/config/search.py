"""The `[search]` table of kopt.toml."""

from msgspec import Struct


class SearchSettings(Struct, frozen=True, forbid_unknown_fields=True):
    population: int = 50
    generations: int = 10
    num_seeds: int | None = None  # None takes the strategy's own number
    stages: int = 3
    maco: bool | None = None  # None turns roles on when there is a model

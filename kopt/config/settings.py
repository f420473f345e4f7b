"""Every setting of a run. The top-level names are those of the flags and of kopt.toml."""

from typing import Literal

from msgspec import Struct, field

from kopt.config.llm import LLMSettings
from kopt.config.search import SearchSettings
from kopt.model import Mode, Precision


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    tasks: tuple[str, ...] = ()
    out: str | None = None
    device: tuple[str, ...] = ("auto",)
    threads: int | None = None
    ray: str | None = None

    model: tuple[str, ...] = ()
    base_url: str | None = None
    concurrency: int = 16
    proposer: Literal["builtin", "llm", "both"] | None = None  # None is "both" with a model, else "builtin"
    strategy: str = "auto"
    seed: int = 0

    trials: int | None = None
    time_limit: float = 800
    token_budget: int | None = None
    max_cost: float | None = None

    entry: str | None = None
    inputs: str | None = None
    mode: Mode | None = None
    precision: Precision = "reference"
    allow_torch: bool = False
    timeout: float | None = None

    llm: LLMSettings = field(default_factory=LLMSettings)
    search: SearchSettings = field(default_factory=SearchSettings)

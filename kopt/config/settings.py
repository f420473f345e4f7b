"""Every setting of a run. The top-level names are those of the flags and of kopt.toml."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kopt.config.llm import LLMSettings
from kopt.config.search import SearchSettings
from kopt.errors import InputError
from kopt.records import Mode, Precision
from kopt.records.memory import cap_in_bytes

Count = Annotated[int, Meta(ge=1, le=2**62)]
Text = Annotated[str, Meta(min_length=1)]
NO_LIBRARY = "off"


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    tasks: tuple[Text, ...] = ()
    out: Text | None = None
    device: Annotated[tuple[Text, ...], Meta(min_length=1)] = ("auto",)
    threads: Count | None = None
    overlap: Count | None = None  # tasks at once on a machine; None goes by its cores
    ray: Text | None = None
    library: Text | None = None  # a folder. Loading the settings gives the user's default; without that, None is off

    model: tuple[Text, ...] = ()
    base_url: Text | None = None
    concurrency: Annotated[int, Meta(ge=1, le=10_000)] = 16
    proposer: Literal["builtin", "llm", "both"] | None = None  # None is "both" with an LLM, else "builtin"
    strategy: str = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**62)] = 0

    trials: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    time_limit: Annotated[float, Meta(ge=0)] = 800  # 0 is no limit
    token_budget: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    max_cost: Annotated[float, Meta(ge=0)] | None = None

    entry: Text | None = None
    inputs: Text | tuple[Text, ...] | None = None  # several are examples of ranges of sizes
    mode: Mode | None = None
    precision: Precision = "reference"
    allow_torch: bool = False
    backward: bool = False
    max_memory: Text | Count | None = None  # of a call: bytes, a size with a unit, or a share of the leanest baseline's
    max_autotune: bool | None = None  # among the baselines; None has it in searches of ten minutes or more
    timeout: Annotated[float, Meta(gt=0)] | None = None

    llm: LLMSettings = field(default_factory=LLMSettings)
    search: SearchSettings = field(default_factory=SearchSettings)

    def __post_init__(self) -> None:
        try:
            cap_in_bytes(self.max_memory or 1, 1)
        except ValueError as error:
            raise InputError(f"max_memory: {error}") from None

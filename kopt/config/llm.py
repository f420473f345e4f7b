"""The `[llm]` table of kopt.toml. It names the variables that hold keys, and never holds a key itself."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Price = Annotated[float, Meta(ge=0)]  # dollars for a million tokens
Temperature = Annotated[float, Meta(ge=0, le=2)]


USUAL_MAX_TOKENS = 32_000


class PerLLMSettings(Struct, frozen=True, forbid_unknown_fields=True):
    input_price: Price | None = None
    output_price: Price | None = None
    cached_price: Price | None = None  # None is the input price
    cache_write_price: Price | None = None  # None is 1.25 times the input price
    base_url: str | None = None
    api: Literal["responses"] | None = None  # None turns to it once the server asks for it
    concurrency: Count | None = None
    max_tokens: Count | None = None
    temperature: Temperature | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # merged into each request's body


class AccountSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Keys that share their limits, and so cool down together."""

    provider: str
    variable: str
    concurrency: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None


class LLMSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_tokens: Count = USUAL_MAX_TOKENS  # that is where it starts; any other value is a cap
    temperature: Temperature | None = None
    deadline_s: Seconds = 1800
    silence_s: Seconds = 600
    attempts: Count = 6
    backoff_s: Seconds = 0.5
    outage_s: Seconds = 600
    park_s: Seconds = 600
    key_concurrency: Count | None = None
    key_requests_per_minute: Count | None = None
    key_tokens_per_minute: Count | None = None
    accounts: tuple[AccountSettings, ...] = ()
    models: dict[str, PerLLMSettings] = field(default_factory=dict)  # by PROVIDER/NAME

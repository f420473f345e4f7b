"""The `[llm]` table of kopt.toml."""

from msgspec import Struct


class LLMSettings(Struct, frozen=True, forbid_unknown_fields=True):
    max_tokens: int = 32_000
    deadline_s: float = 1800

"""The `max_tokens` that an LLM is sent. It rises after a cut-off, and falls to what the server and the account take."""

from __future__ import annotations

import math

import anyio

from kopt.config.llm import USUAL_MAX_TOKENS, LLMSettings
from kopt.engine.log import log
from kopt.engine.pools.llm.providers import LLM

HIGHEST = 128_000


class ReplyLimit:
    def __init__(self, llm: LLM, settings: LLMSettings) -> None:
        configured = llm.settings.max_tokens or (
            None if settings.max_tokens == USUAL_MAX_TOKENS else settings.max_tokens
        )
        self.accepted = 0  # the highest that has had a reply
        self._spec = llm.spec
        self._wanted = configured or llm.usual_max_tokens
        self._ceiling = configured or HIGHEST
        self._affordable = self._ceiling
        self._affordable_until = -math.inf
        self._remember_s = settings.park_s

    @property
    def tokens(self) -> int:
        is_short = anyio.current_time() < self._affordable_until
        return min(self._wanted, self._ceiling, self._affordable if is_short else self._ceiling)

    def replied(self, sent: int, *, was_cut_off: bool) -> None:
        """Only later requests get the higher limit, as a budget has reserved no more than `sent` for this one."""
        self.accepted = max(self.accepted, sent)
        if was_cut_off and self._wanted <= sent < self._ceiling:
            self._wanted = min(2 * sent, self._ceiling)
            log.info("max_tokens_raised", model=self._spec, max_tokens=self._wanted)

    def cap_for_server(self, tokens: int) -> None:
        self._ceiling = min(self._ceiling, tokens)

    def cap_for_account(self, tokens: int) -> None:
        """For a while only: credit may be bought, and limits raised."""
        self._affordable, self._affordable_until = tokens, anyio.current_time() + self._remember_s
        log.info("max_tokens_lowered", model=self._spec, max_tokens=tokens)

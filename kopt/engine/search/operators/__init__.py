"""Ways to breed. Parents are chosen alike in both forms; `numeric` then moves knobs, and `llm_edits` asks an LLM."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kopt.engine.interfaces import Proposal


@dataclass
class Breeding:
    """The operator of one attempt. The pipeline applies it to the attempt's shard, and it keeps what it bred."""

    uses_llm: bool
    build: Callable[[Any, random.Random], Proposal | None]
    generation: int = 0
    proposal: Proposal | None = None
    outlasts_silence: bool = False  # as `Job`'s

    def breed(self, shard: Any, rng: random.Random) -> Proposal | None:
        proposal = self.build(shard, rng)
        self.proposal = proposal and replace(proposal, generation=self.generation)
        return self.proposal

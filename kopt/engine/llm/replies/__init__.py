"""Turns an LLM's reply into a whole candidate file, or into the reason why there is none."""

from kopt.engine.llm.replies.managing import with_replay, with_weight_cache
from kopt.engine.llm.replies.reader import read_candidate

__all__ = ["read_candidate", "with_replay", "with_weight_cache"]

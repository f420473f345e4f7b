"""The LLMs behind the `Proposer` seam: HTTP providers, command-line programs and mailboxes."""

from kopt.engine.pools.llm.pool import LLMPool, describe, open_proposer

__all__ = ["LLMPool", "describe", "open_proposer"]

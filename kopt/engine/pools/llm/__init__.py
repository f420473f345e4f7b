"""The models behind the `Proposer` seam: HTTP providers, command-line programs and mailboxes."""

from kopt.engine.pools.llm.pool import ModelPool, describe, open_proposer

__all__ = ["ModelPool", "describe", "open_proposer"]

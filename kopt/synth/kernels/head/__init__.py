"""Heads and losses that never store the logits."""

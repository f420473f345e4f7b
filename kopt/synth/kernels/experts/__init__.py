"""Mixtures of experts, with no wait for the host."""

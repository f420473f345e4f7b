"""Cuts a large model into regions, each a function of its own, which an LLM can rewrite one at a time."""

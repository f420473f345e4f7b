"""Compiler seeds and recipes: candidates that need no LLM."""

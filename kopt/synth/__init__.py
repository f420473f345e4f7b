"""Compiler seeds and recipes: candidates that need no LLM. Only workers import this package."""

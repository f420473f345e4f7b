"""What the stages draw on: API keys, LLM providers and workers."""

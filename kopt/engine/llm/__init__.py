"""What kopt asks of an LLM, and how it reads the replies."""

"""Code that runs in worker processes, where torch and triton are loaded."""

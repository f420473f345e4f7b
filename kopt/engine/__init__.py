"""The search engine. It never imports torch or triton."""

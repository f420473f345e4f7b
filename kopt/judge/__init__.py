"""Decides whether a candidate is right, and how fast. `candidate` may never import `reference`."""

"""Loads a task and handles its tensors. Both sides of the judge use it."""

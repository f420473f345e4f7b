"""From a user's real calls to tasks."""

"""What the stages and the campaign share: jobs, each task's search, and budgets."""

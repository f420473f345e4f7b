"""One file a stage. Each works on one job, and knows nothing of the streams."""

"""One file a stage. A stage works on a job and names its next step, or None if the job ends there."""

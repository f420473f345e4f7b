"""Python loops over time with a carried state, as one kernel."""

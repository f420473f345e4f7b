"""The side that holds the answers and the baselines. It never runs a candidate's code."""

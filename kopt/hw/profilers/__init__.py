"""Counters from `ncu` and `perf`, and estimates where there are none."""

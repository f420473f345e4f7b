"""Kernels for runs of pointwise calls."""

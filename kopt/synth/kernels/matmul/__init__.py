"""Kernels for matrix multiplications."""

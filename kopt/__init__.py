"""Faster, verified Triton replacements for PyTorch modules and Triton operators."""

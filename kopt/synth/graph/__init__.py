"""A forward pass as a graph of ATen calls."""

"""Recipes that rearrange a graph's calls, and add no kernel family of their own."""

"""Turns a graph into source text."""

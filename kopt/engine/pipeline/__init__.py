"""Joins the stages with streams, and shares the pools between tasks."""

"""Turns a model's reply into a whole candidate file, or into the reason why there is none."""

from kopt.engine.replies.reader import read_candidate

__all__ = ["read_candidate"]

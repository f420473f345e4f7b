"""Which way a warp runs through a tile when Triton cannot prove that its addresses are adjacent."""

from __future__ import annotations

import triton


def runs_along_last(is_gpu: bool) -> bool:
    """Triton 3.6 takes the first dimension, and later releases the last. The wrong order is up to ten times slower."""
    return not is_gpu or not triton.__version__.startswith("3.6.")

"""Every rule, in order. A rule gives a pattern of the forward graph a backward pass of its own."""

from __future__ import annotations

from kopt.synth.recipes import Recipe
from kopt.synth.training.rules import heads, norms, packing, scans

RULES = (
    Recipe("scans", scans.rewrite, removes_loop=True),
    Recipe("heads", heads.rewrite),
    Recipe("packed_linears", packing.rewrite),
    Recipe("norms", norms.rewrite),
)

"""Turns reductions, and the calls around them, into as few passes over memory as their sizes allow.

`regions` picks the calls, `lowering` states them as `expressions` over named axes, `schedule` cuts those into kernels,
`tiling` shapes each kernel and `emit` writes it.
"""

"""Every recipe, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kopt.synth import library_calls
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.kernels.attention import recipe as attention
from kopt.synth.kernels.conv import channel_mixing, depthwise, direct, half, pools
from kopt.synth.kernels.conv import recipe as convolutions
from kopt.synth.kernels.decode import recipe as decoding
from kopt.synth.kernels.experts import recipe as experts
from kopt.synth.kernels.head import recipe as heads
from kopt.synth.kernels.layers import recipe as layers
from kopt.synth.kernels.matmul import recipe as matmuls
from kopt.synth.kernels.pointwise import recipe as pointwise_runs
from kopt.synth.kernels.recurrent import recipe as recurrent
from kopt.synth.kernels.reduction import recipe as reductions
from kopt.synth.kernels.scan import recipe as scans
from kopt.synth.rewrites import (
    concatenation,
    counters,
    folded_norms,
    moved_picks,
    moved_pools,
    moved_sums,
    patches,
    real_rotations,
    recurrent_loops,
    simpler_matmuls,
)


@dataclass(frozen=True)
class Recipe:
    name: str
    rewrite: Callable[[Graph, Context], None]
    before_layout: bool = False  # it runs before the layout of convolutions is chosen, and adds no launcher
    built_in: bool = False  # every seed has it, the compiler's too, so origins do not name it
    removes_loop: bool = False  # no seed leaves it out, as the unrolled loop is slow both to compile and to run


RECIPES = (
    Recipe("recurrent_loops", recurrent_loops.rewrite, before_layout=True),
    Recipe("simpler_matmuls", simpler_matmuls.rewrite, before_layout=True),
    Recipe("folded_norms", folded_norms.rewrite, before_layout=True),
    Recipe("moved_pools", moved_pools.rewrite, before_layout=True),
    Recipe("moved_sums", moved_sums.rewrite, before_layout=True),
    Recipe("moved_picks", moved_picks.rewrite, before_layout=True),
    Recipe("real_rotations", real_rotations.rewrite, before_layout=True),
    Recipe("patches", patches.rewrite, before_layout=True),
    Recipe("experts", experts.rewrite, removes_loop=True),
    Recipe("scans", scans.rewrite, removes_loop=True),
    Recipe("heads", heads.rewrite),
    Recipe("decoding", decoding.rewrite),
    Recipe("half_convolutions", half.rewrite),
    Recipe("recurrent", recurrent.rewrite),
    Recipe("layers", layers.rewrite),
    Recipe("attention", attention.rewrite),
    Recipe("direct_convolutions", direct.rewrite),
    Recipe("depthwise", depthwise.rewrite),
    Recipe("channel_mixing", channel_mixing.rewrite),
    Recipe("convolutions", convolutions.rewrite),
    Recipe("matmuls", matmuls.rewrite),
    Recipe("padding", library_calls.pad_matmuls, built_in=True),
    Recipe("widening", library_calls.widen_on_cpu, built_in=True),
    Recipe("reductions", reductions.rewrite),
    Recipe("pools", pools.rewrite),
    Recipe("pointwise_runs", pointwise_runs.rewrite),
    Recipe("concatenation", concatenation.rewrite),
    Recipe("counters", counters.rewrite),
    Recipe("library_linears", library_calls.choose_linears_on_cpu, built_in=True),
    Recipe("library_attention", library_calls.choose_attention, built_in=True),
)

"""Device functions that store fp32 values as fp16 planes, for tensor cores to multiply at TF32's or fp32's accuracy."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def finite_size(x):
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def half_scales(peak):
    # The power of two that brings `peak` into [2**14, 2**15), near the top of fp16's range, and its inverse.
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_halves(x):
    # Two fp16 numbers that sum to 22 bits of x. Infinity goes in the low one, which never meets another low one:
    # in the high one, it would meet low halves of either sign and give NaN.
    high = tl.where(tl.abs(x) < float("inf"), x, tl.where(x > 0, 1.0, -1.0)).to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)

"""Device functions behind the opcodes. They are accurate to a few fp32 ulps, and need no vendor library."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def tanh(x):
    # The closed form cancels near zero, where the series takes over.
    square = x * x
    series = x + x * square * (-0.333333333 + square * (0.133333333 + square * (-0.053968254 + square * 0.021)))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * 2.8853900817779268) + 1.0))


@triton.jit
def expm1(x):
    tail = 0.0416666667 + x * (0.00833333333 + x * (0.00138888889 + x * 0.000198412698))
    return tl.where(tl.abs(x) < 0.3, x + x * x * (0.5 + x * (0.166666667 + x * tail)), tl.exp(x) - 1.0)


@triton.jit
def log1p(x):
    # The ratio undoes the rounding of 1 + x.
    rounded = 1.0 + x
    ratio = tl.where(x < 1.0, x / (rounded - 1.0), 1.0)
    return tl.where(rounded == 1.0, x, tl.log(rounded) * ratio)


@triton.jit
def softplus(x, threshold):
    return tl.where(x > threshold, x, maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x))))


@triton.jit
def mish(x):
    # tanh(log(1 + e)) = n / (n + 2), with n = e * (e + 2).
    e = tl.exp2(tl.minimum(x, 20.0) * 1.4426950408889634)
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


@triton.jit
def gelu(x):
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x):
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def hardsigmoid(x):
    return minimum(maximum(x + 3.0, 0.0), 6.0) * 0.16666666666666666


@triton.jit
def checked(is_in_range, x):
    # Triton keeps this only in a kernel that is launched with `debug=True`.
    tl.device_assert(is_in_range, "index out of range")
    return x

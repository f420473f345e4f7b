"""Device functions that generated kernels call. They are accurate to a few fp32 ulps and need no vendor library."""

from __future__ import annotations

import re

_SOURCES = """
@triton.jit
def _max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _tanh(x):
    # The closed form cancels near zero, where the series takes over.
    square = x * x
    series = x + x * square * (-0.333333333 + square * (0.133333333 + square * (-0.053968254 + square * 0.021)))
    return tl.where(square < 0.09, series, 1.0 - 2.0 / (tl.exp2(x * 2.8853900817779268) + 1.0))


@triton.jit
def _expm1(x):
    tail = 0.0416666667 + x * (0.00833333333 + x * (0.00138888889 + x * 0.000198412698))
    return tl.where(tl.abs(x) < 0.3, x + x * x * (0.5 + x * (0.166666667 + x * tail)), tl.exp(x) - 1.0)


@triton.jit
def _log1p(x):
    # The ratio undoes the rounding of 1 + x.
    rounded = 1.0 + x
    ratio = tl.where(x < 1.0, x / (rounded - 1.0), 1.0)
    return tl.where(rounded == 1.0, x, tl.log(rounded) * ratio)


@triton.jit
def _softplus(x, threshold):
    return tl.where(x > threshold, x, _max(x, 0.0) + _log1p(tl.exp(-tl.abs(x))))


@triton.jit
def _mish(x):
    # tanh(log(1 + e)) = n / (n + 2), with n = e * (e + 2).
    e = tl.exp2(tl.minimum(x, 20.0) * 1.4426950408889634)
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


@triton.jit
def _gelu(x):
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _gelu_tanh(x):
    return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _hardsigmoid(x):
    return _min(_max(x + 3.0, 0.0), 6.0) * 0.16666666666666666


@triton.jit
def _finite_size(x):
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def _half_scales(peak):
    # The power of two that brings `peak` into [2**14, 2**15), near the top of fp16's range, and its inverse.
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 15)
    return ((268 - exponent) << 23).to(tl.float32, bitcast=True), ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _halves(x):
    # Two fp16 numbers that sum to 22 bits of x. Infinity goes in the low one, which never meets another low one:
    # in the high one, it would meet low halves of either sign and give NaN.
    high = tl.where(tl.abs(x) < float("inf"), x, tl.where(x > 0, 1.0, -1.0)).to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _multiply(x, w, total, TURNED: tl.constexpr):
    # Tensor cores want 64 rows, and many columns.
    return tl.dot(w, x.T, total) if TURNED else tl.dot(x, w.T, total)
"""

_FUNCTIONS = {re.findall(r"def (\w+)", text)[0]: text + "\n" for text in _SOURCES.strip().split("\n\n\n")}


def functions_for(source: str) -> tuple[str, ...]:
    """The definitions that `source` needs, for a launcher's `shared`."""
    needed: list[str] = []
    for name, text in reversed(_FUNCTIONS.items()):  # each calls only those above it
        if re.search(rf"(?<![\w.]){name}\b", "".join([source, *needed])):
            needed.insert(0, text)
    return tuple(needed)

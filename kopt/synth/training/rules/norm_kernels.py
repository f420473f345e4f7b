"""All of a norm's gradients in one pass over its rows."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def differentiate_norm(
    x, cotangent, for_x, sums, operands, gain, residual, rows, width, scale: tl.constexpr,
    IS_CENTRED: tl.constexpr, HAS_BIAS: tl.constexpr, INDEX: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`sums` gets this program's share of the gradients of the gain and the bias. `residual` is added to that of `x`.

    `scale(square, cotangent, operands)` gives a row's factor from its mean square, and the gradient of that mean.
    """
    column = tl.arange(0, WIDTH)[None, :]
    gains = tl.load(gain + column, mask=column < width, other=0.0).to(tl.float32)
    for_gain = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
    for_bias = for_gain
    for first in tl.range(tl.program_id(0) * BLOCK_ROWS, rows, tl.num_programs(0) * BLOCK_ROWS, num_stages=STAGES):
        row = first + tl.arange(0, BLOCK_ROWS)[:, None].to(INDEX)
        at, inside = row * width + column, (row < rows) & (column < width)
        centred = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
        given = tl.load(cotangent + at, mask=inside, other=0.0).to(tl.float32)
        if residual is not None:
            bypassed = tl.load(residual + at, mask=inside, other=0.0)
        if IS_CENTRED:
            centred = tl.where(inside, centred - tl.sum(centred, 1, keep_dims=True) / width, 0.0)
        square = tl.sum(centred * centred, 1, keep_dims=True) / width
        factor, for_square = scale(square, tl.sum(given * gains * centred, 1, keep_dims=True), operands)
        factor = tl.where(row < rows, factor, 0.0)
        gradient = given * gains * factor + centred * tl.where(square == 0, 0.0, for_square * (2.0 / width))
        if IS_CENTRED:
            gradient -= tl.sum(tl.where(inside, gradient, 0.0), 1, keep_dims=True) / width
        if residual is not None:
            gradient += bypassed
        tl.store(for_x + at, gradient, mask=inside)
        for_gain += given * centred * factor
        if HAS_BIAS:
            for_bias += given
    share = sums + tl.program_id(0) * (1 + HAS_BIAS) * width + column
    tl.store(share, tl.sum(for_gain, 0, keep_dims=True), mask=column < width)
    if HAS_BIAS:
        tl.store(share + width, tl.sum(for_bias, 0, keep_dims=True), mask=column < width)

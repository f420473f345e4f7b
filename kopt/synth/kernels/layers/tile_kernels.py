"""The kernel that works on whole rows, and what the kernels of a layer and their generated functions share."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.synth.codegen.grids import ceil_div


def strided_view(tensor: torch.Tensor, shape: tuple, strides: tuple, offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def describe_if_aligned(tensor: torch.Tensor, block: list) -> TensorDescriptor | torch.Tensor:
    """A descriptor for TMA, or the tensor itself where its rows are not aligned as that needs."""
    *outer, inner = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and all(each and each * tensor.itemsize % 16 == 0 for each in outer)
    return TensorDescriptor.from_tensor(tensor, block) if is_aligned and inner == 1 else tensor


@triton.jit
def await_inputs(IS_DEPENDENT: tl.constexpr):
    if IS_DEPENDENT:
        tl.extra.cuda.gdc_wait()


@triton.jit
def release_next(IS_DUE: tl.constexpr):
    """Once every program has called it, those of the next kernel may take their places and wait."""
    if IS_DUE:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def is_below(index, count, BLOCK: tl.constexpr):
    """A mask, which costs nothing where the count is known to fill its blocks."""
    if isinstance(count, tl.tensor):
        return index < count
    elif count % BLOCK == 0:
        return index == index
    else:
        return index < count


@triton.jit
def lanes(COUNT: tl.constexpr):
    return tl.arange(0, COUNT)[None, :]


@triton.jit
def laid_out_as(sums, x):
    """`x`, spread over the threads as the result of a dot is.

    Left to itself, Triton computes with what it loads in another layout, and moves the wider results through shared
    memory. It cannot see that this condition always holds, but LLVM can, and drops it.
    """
    return tl.where(sums.to(tl.int32, bitcast=True) | 1 != 0, x, tl.zeros_like(x))


@triton.jit
def store_tile(out, y, corner, row, column, mask, pitch):
    if isinstance(out, tl.tensor_descriptor):
        out.store([corner[0], corner[1]], tl.broadcast_to(y, mask.shape).to(out.dtype))
    else:
        tl.store(out + row * pitch + column, y, mask=mask)


@triton.jit
def row_mean(x, has_column, WIDTH: tl.constexpr):
    return tl.sum(tl.where(has_column, x, -0.0), 1, keep_dims=True) * (1 / WIDTH)


@triton.jit
def head_mean(x, WIDTH: tl.constexpr, lanes: tl.constexpr):
    """Each element becomes the mean of its run of `WIDTH` columns.

    After a reshape, Triton may move a tile of sums through shared memory. These choices it settles as it compiles.
    """
    tl.static_assert(x.shape[1] >= WIDTH, "a tile must hold whole heads")
    head = lanes(x.shape[1]) // WIDTH
    means = x
    for each in tl.static_range(x.shape[1] // WIDTH):
        means = tl.where(head == each, row_mean(x, head == each, WIDTH), means)
    return means


@triton.jit
def store_moments(out, y, corner, row, has_row, WIDTH: tl.constexpr, IS_CENTRED: tl.constexpr, lanes: tl.constexpr):
    """For each 64 columns of a row, the sum of squares. If centred, it is about their own mean, which follows it."""
    EACH: tl.constexpr = 2 if IS_CENTRED else 1
    SLOTS: tl.constexpr = (WIDTH + 63) // 64 * EACH
    column, slot, moments = lanes(y.shape[1]), lanes(y.shape[1] // 64 * EACH), 0.0
    for each in tl.static_range(y.shape[1] // 64):
        inside, centred = (column // 64 == each) & is_below(corner[1] + column, WIDTH, 64), y
        if IS_CENTRED:
            count = 64 if WIDTH % 64 == 0 else tl.minimum(WIDTH - corner[1] - 64 * each, 64)
            mean = row_mean(y, inside, 1) * (1 / count)
            centred, moments = y - mean, tl.where(slot == 2 * each + 1, mean, moments)
        moments = tl.where(slot == EACH * each, row_mean(centred * centred, inside, 1), moments)
    slot += corner[1] // 64 * EACH
    tl.store(out + row * SLOTS + slot, moments, mask=has_row & (slot < SLOTS))


@triton.jit
def swap_columns(x, DISTANCE: tl.constexpr):
    """Column `c` gets column `c ^ DISTANCE`. In a tile of sums, that is mostly another register of the same thread."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    first, second = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
    return tl.reshape(tl.permute(tl.join(second, first), (0, 1, 3, 2)), x.shape)


@triton.jit
def gelu_in_16_bits(x, IS_TANH: tl.constexpr):
    """Within 6e-6 of it, with one `exp2` and no division. The series is of log2 of the distribution's tail."""
    size = tl.minimum(tl.abs(x), 6.0)
    if IS_TANH:
        series = -0.46213269 + size * (-0.049957834 + size * (0.0096342005 - size * 0.0020952737))
        series = -1.0000497 + size * (-1.1500541 + size * series)
    else:
        series = -0.46075956 + size * (-0.050981668 + size * (0.0067312766 - size * 0.00042377382))
        series = -1.0000263 + size * (-1.1505958 + size * series)
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - size * tl.exp2(series)


@triton.jit
def sigmoid_by_root(x):
    """A division would take five instructions."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def row_pass(
    outs, operands, live_rows, parts, IS_DEPENDENT: tl.constexpr, INDEX: tl.constexpr,
    BLOCK: tl.constexpr, RELEASE: tl.constexpr = 0,
):  # fmt: skip
    """Each part is a count of rows, their width, a tile's width and most rows, and a function that stores a tile.

    `live_rows` may point to a smaller count.
    """
    await_inputs(IS_DEPENDENT)
    release_next(IS_DEPENDENT and RELEASE)
    tile = tl.program_id(0)
    for part in tl.static_range(len(parts)):
        tile -= row_tile(outs[part], operands, live_rows, tile, *parts[part], INDEX, BLOCK)


@triton.jit
def row_tile(
    outs, operands, live_rows, tile, rows, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, MOST_ROWS: tl.constexpr,
    finish: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Returns how many tiles the part has."""
    BLOCK_M: tl.constexpr = min(MOST_ROWS, max(1, BLOCK // BLOCK_N))
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    corner = (tile // across * BLOCK_M, tile % across * BLOCK_N)
    count = rows if live_rows is None else tl.load(live_rows)
    if (tile >= 0) & (corner[0] < count):
        row = corner[0].to(INDEX) + tl.arange(0, BLOCK_M)[:, None]
        column = corner[1] + tl.arange(0, BLOCK_N)[None, :]
        finish(outs, row, column, row < count, is_below(column, WIDTH, BLOCK_N), operands)
    return tl.cdiv(rows, BLOCK_M) * across


def launch_row_pass(
    kernel: triton.JITFunction, knobs: dict, outs: tuple, operands: tuple, parts: tuple, options: tuple
) -> None:
    tiles = 0
    for rows, width, tile, most_rows in parts:
        tiles += ceil_div(rows, min(most_rows, max(1, knobs["BLOCK"] // tile))) * ceil_div(width, tile)
    kernel[(tiles,)](*outs, *operands, **knobs, **dict(options))

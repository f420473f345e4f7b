"""Functions with which launchers size their grids, and kernels find their tiles."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


def ceil_div(count: int, size: int) -> int:
    """Many times quicker to call than `triton.cdiv`."""
    return (count + size - 1) // size


def power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The smallest power of two that holds `count`, kept within these bounds."""
    return min(most, max(least, 1 << max(count - 1, 0).bit_length()))


@triton.jit
def tile_in_band(tile, tiles_m, tiles_n):
    """A tile's row and column. Those that run together cover a compact patch, so that they share their reads in L2."""
    band = tile // (8 * tiles_n) * 8
    height = tl.minimum(tiles_m - band, 8)
    return band + tile % (8 * tiles_n) % height, tile % (8 * tiles_n) // height


@triton.jit
def offset_of(index, axes):
    """The offset of element number `index`. `axes` has a size and a stride for each, the outermost first."""
    offset = 0 * index
    for axis in tl.static_range(len(axes) - 1, 0, -1):
        offset += index % axes[axis][0] * axes[axis][1]
        index //= axes[axis][0]
    return offset + index * axes[0][1]


def launch_programs(kernel: triton.JITFunction, knobs: dict, programs: int, tensors: tuple, operands: tuple) -> None:
    """The launcher of any kernel whose grid does not depend on its knobs."""
    kernel[(programs,)](*tensors, *operands, **knobs)

# mypy: allow-untyped-defs
"""Device functions that steer the layouts that Triton chooses."""

import triton
import triton.language as tl


@triton.jit
def without_layout(x):
    """A loaded row or column would hand its layout on to the tile's sums, which then go through shared memory."""
    if len(x.shape) == 2 and x.shape[0] == 1:
        x = tl.reshape(x, (x.shape[1],))[None, :]
    elif len(x.shape) == 2 and x.shape[1] == 1:
        x = tl.reshape(x, (x.shape[0],))[:, None]
    return x

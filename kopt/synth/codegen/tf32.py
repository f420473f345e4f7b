"""Rounds to TF32. Tensor cores only truncate, which is a bias that adds up."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl


@triton.jit
def nearest_tf32(x):
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    rounded = ((x.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)

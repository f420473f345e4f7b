"""Rounds to TF32. Tensor cores only truncate, which is a bias that adds up."""
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl


@triton.jit
def nearest_tf32(x):
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def finish_dots(PRECISION: tl.constexpr):
    """After a dot whose left operand was rounded, or the next turn could overwrite registers that it still reads."""
    if PRECISION == "tf32" and tl.target_info.cuda_capability_geq(9) and not tl.target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // no result in $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1
        )


def round_to_tf32(x: torch.Tensor) -> torch.Tensor:
    rounded = ((x.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)

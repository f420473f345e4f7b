"""Source text that rounds to TF32. Tensor cores only truncate, which is a bias that adds up."""

IN_KERNEL = """\
@triton.jit
def _nearest_tf32(x):
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)
"""

ON_HOST = """\
def nearest_tf32(x):
    rounded = ((x.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)
"""

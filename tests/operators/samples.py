"""Parts of operator files."""

import textwrap

from kopt.config.settings import Settings
from kopt.source.tasks import load_task

KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def twice_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * tl.load(x + i, i < n), i < n)
"""
LAUNCHER = """
def twice(x):
    y = torch.empty_like(x)
    twice_kernel[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), BLOCK=256)
    return y
"""
INPUTS = """
def get_inputs():
    return [torch.randn(4096)]
"""
LAYER = """
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return twice(x)

    @staticmethod
    def backward(ctx, gradient):
        return twice(gradient)
"""


def operator(*parts, launcher=LAUNCHER):
    return "\n".join(map(textwrap.dedent, (KERNEL, launcher, *parts)))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def task_of(folder, content, name="op.py", **settings):
    write(folder, {name: content})
    return load_task(folder / name, Settings(**settings))

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from kopt.runtime import launch_directly
from tests.synth.helpers import load

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def scale(x, out, size, factor, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) * factor, at < size)

STEP = tl.constexpr(1000)

@triton.autotune([triton.Config({"BLOCK": 16})], [])
@triton.jit
def count(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.arange(0, BLOCK) * STEP)

@triton.jit
def double(source, target):
    target.store([0, 0], source.load([0, 0]) * 2)
"""


@pytest.fixture
def kernels(device, monkeypatch):
    """On a CPU, launches go through `run` only if they are told to."""
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the active driver is the GPU's")
    file = load(KERNELS)
    launch_directly(vars(file))
    file.slow = []
    usual = triton.JITFunction.run
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **named: file.slow.append(1) or usual(*args, **named))
    return file


def test_only_the_first_launch_of_each_kind_takes_tritons_way(kernels, device):
    x = torch.randn(65, device=device)
    for given, size, block in [(x, 64, 16), (x, 1, 16), (x, 64, 32), (x.half(), 64, 16)] * 2:
        out = torch.zeros_like(given)
        kernels.scale.run(given, out, size, 3.0, BLOCK=block, grid=lambda named: (64 // named["BLOCK"],), warmup=False)
        torch.testing.assert_close(out[:size], given[:size] * 3)
        assert not out[size:].any()
    assert len(kernels.slow) == 4


def test_a_tuned_kernel_is_launched_directly_until_a_global_in_it_changes(kernels, device):
    out = torch.zeros(16, device=device)
    for _ in range(3):
        kernels.count.run(out.zero_(), grid=(1,), warmup=False)
    assert (out[2], len(kernels.slow)) == (2000, 1)
    kernels.STEP = triton.language.constexpr(3)
    with pytest.raises(RuntimeError, match="STEP has changed"):
        kernels.count.run(out, grid=(1,), warmup=False)


def test_descriptors_and_dependent_launches_stay_in_the_judges_sight(kernels, device, watching):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper")
    with watching() as watch:
        for x in torch.randn(3, 16, 16, device=device):
            out = torch.empty_like(x)
            pair = [TensorDescriptor.from_tensor(each, [16, 16]) for each in (x, out)]
            kernels.double.run(*pair, launch_pdl=True, grid=(1,), warmup=False)
            assert torch.equal(out, x * 2)
    assert (watch.launches, len(kernels.slow)) == (3, 1)

"""The kernels that PyTorch's compiler writes are the starting point of most searches."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

pytestmark = pytest.mark.slow


def normalisations(x):
    return F.gelu(F.layer_norm(x, x.shape[-1:])), F.group_norm(x, 2).mean((2, 3)), x.var((0, 2, 3))


def indexing(x):
    padded = F.pad(x, (1, 2, 3, 0), mode="reflect")
    return torch.cat([F.max_pool2d(padded, 2), F.avg_pool2d(padded, 2)], 1), F.interpolate(x, scale_factor=2), x.mT * 2


def losses(x):
    logits = x.flatten(1)
    return F.cross_entropy(logits, logits[:, :9].argmax(1)), logits.softmax(1).cumsum(1), (x.half() * 3).float()


@pytest.mark.parametrize("function", [normalisations, indexing, losses])
def test_compiled_functions_agree_with_eager(function):
    x = torch.randn(3, 4, 20, 50)
    compiled = torch.compile(function, options={"cpu_backend": "triton", "compile_threads": 1})
    actual, (code, *_) = run_and_get_code(compiled, x)
    assert "@triton.jit" in code
    torch.testing.assert_close(actual, function(x), rtol=1e-3, atol=1e-5)

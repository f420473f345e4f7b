import importlib.util

import numpy as np
import pytest
import torch

from tests.cpu.random_kernels import HEADER, SIZE, Writer, run_on_numpy


def check(seed, folder):
    text = Writer(seed).kernel()
    path = folder / f"kernel_{seed}.py"
    path.write_text(HEADER.removesuffix("\n") + "(do_not_specialize=['p', 'q', 'n'])\n" + text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    generator = np.random.default_rng(seed)
    for _ in range(20):
        scalars = [int(generator.integers(low, high)) for low, high in ((-20, 40), (-20, 40), (1, 70))]
        expected = generator.integers(-100, 100, SIZE, dtype=np.int32)
        actual = torch.tensor(expected)
        run_on_numpy(text, expected, *scalars)
        module.kernel[(1,)](actual, *scalars)
        np.testing.assert_array_equal(actual.numpy(), expected, err_msg=f"with {scalars}:\n{text}")


@pytest.mark.parametrize("seed", range(10))
def test_random_kernel_agrees_with_numpy(seed, tmp_path):
    check(seed, tmp_path)

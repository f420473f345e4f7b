import importlib.util
import shutil

import numpy as np
import pytest
import torch

from kopt.hw.cpu import toolchain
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


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"])
def test_random_kernels_agree_on_every_target(isa, compiler, tmp_path, monkeypatch):
    if isa not in toolchain.supported_isas() or not shutil.which(compiler):
        pytest.skip(f"needs {isa} and {compiler}")
    monkeypatch.setenv("KOPT_CPU_ISA", isa)
    monkeypatch.setenv("CC", compiler)
    first = sum(f"{isa} {compiler}".encode()) * 10
    for seed in range(first, first + 8):
        check(seed, tmp_path)

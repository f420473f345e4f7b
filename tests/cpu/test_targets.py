"""Repeats what depends most on the runtime's headers, with each instruction set and each compiler."""

import shutil

import pytest
import torch

from kopt.hw.cpu import toolchain
from tests.cpu import test_arithmetic as arithmetic
from tests.cpu import test_blocks as blocks
from tests.cpu.test_random_kernels import check


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("isa", ["avx512", "avx2", "portable"])
def test_target(isa, compiler, tmp_path, monkeypatch):
    if isa not in toolchain.supported_isas() or not shutil.which(compiler):
        pytest.skip(f"needs {isa} and {compiler}")
    monkeypatch.setenv("KOPT_CPU_ISA", isa)
    monkeypatch.setenv("CC", compiler)
    for kernel in (arithmetic.common_functions, arithmetic.narrow, blocks.matmul):
        kernel.device_caches.clear()
    arithmetic.test_common_functions_are_accurate_to_a_few_last_places(torch.float32, 4e-7)
    arithmetic.test_narrow_floats_round_to_nearest_even(torch.float16)
    blocks.test_dot(torch.float32, torch.float32, (32, 128, 32), "ab", "ieee")
    blocks.test_rows_of_zeros_still_meet_what_is_not_finite(torch.bfloat16)
    first = sum(f"{isa} {compiler}".encode()) * 10
    for seed in range(first, first + 5):
        check(seed, tmp_path)

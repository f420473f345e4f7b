"""The table of GPU generations, and what recipes are told from it."""

import subprocess
import sys

import pytest

from kopt.records.target import CPU, Dot, dot_for, target_of


def test_a_card_without_a_row_takes_the_one_before_it():
    assert (target_of("sm_103").arch, target_of("sm_103").tensor_memory_columns) == ("sm_103", 512)
    assert target_of("sm_121").shared_bytes == target_of("sm_89").shared_bytes == 101_376
    assert target_of("sm_90a").has_tma and not target_of("sm_89").has_tma


def test_an_old_gpu_is_not_taken_for_a_cpu():
    assert target_of("sm_75").is_gpu and not target_of("sm_75").is_supported
    assert target_of("avx512") is CPU


@pytest.mark.parametrize(
    ("arch", "left", "right", "may_round", "wanted"),
    [
        ("sm_90", "torch.bfloat16", "bfloat16", True, Dot("bfloat16", "ieee")),
        ("sm_90", "float16", "bfloat16", False, Dot("float32", "tf32x3", 2)),
        ("sm_80", "float32", "float32", True, Dot("float32", "tf32", 1)),
        ("sm_75", "float32", "float32", True, Dot("float32", "ieee")),
        ("cpu", "float32", "float16", True, Dot("float32", "ieee")),
    ],
)
def test_a_dot_is_as_exact_as_its_reference(arch, left, right, may_round, wanted):
    assert dot_for(target_of(arch), left, right, may_round=may_round) == wanted


# PyTorch remembers which of its two interfaces was used, so this cannot share a process with other tests.
_SETTINGS = """
import torch
from torch.backends import cuda, cudnn
from kopt.records.target import target_of
from kopt.synth.context import Context

def rounding(arch="sm_90", precision="reference"):
    context = Context.planning_for(target_of(arch), 132, torch.device("cpu"), precision)
    return context.matmul_tf32, context.cudnn_tf32, context.rnn_tf32

assert rounding() == (False, True, True)
assert rounding(precision="tf32") == (True, True, True)
assert rounding("sm_75", "tf32") == (False, False, False)
cuda.matmul.allow_tf32, cudnn.allow_tf32 = True, False
assert rounding() == (True, False, False)
cuda.matmul.fp32_precision, cudnn.conv.fp32_precision = "ieee", "tf32"
assert rounding() == (False, True, False)
cuda.matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
assert rounding()[0]
"""


@pytest.mark.slow
def test_tf32_is_read_from_either_of_pytorchs_interfaces():
    subprocess.run([sys.executable, "-c", _SETTINGS], check=True)

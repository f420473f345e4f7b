"""What each GPU generation, and the CPU, offers a kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

_KIB, _MIB = 1024, 1024 * 1024
_HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Target:
    arch: str  # "sm_90", or "cpu"
    generation: str
    is_gpu: bool = True
    is_supported: bool = True  # by Triton. An older GPU runs kernels, but `tl.dot` leaves its tensor cores idle.
    matrix_types: tuple[str, ...] = ()  # of the operands that tensor cores take
    matrix_instruction: Literal["", "mma", "wgmma", "tcgen05"] = ""  # the last two read operands in shared memory
    shared_bytes: int = 0  # the most that one program may have
    registers: int = 65536  # of a multiprocessor; a thread has at most 255
    tensor_memory_columns: int = 0  # each holds 128 fp32 sums
    l2_bytes: int = 0  # of the generation's most common card
    has_tma: bool = False  # tensor descriptors are copied by hardware
    has_dependent_launch: bool = False  # a kernel may start before the one ahead of it ends

    @property
    def has_tensor_cores(self) -> bool:
        return bool(self.matrix_types)


CPU = Target("cpu", "CPU", is_gpu=False, registers=0)

_OLDER = Target("sm_75", "older than Ampere", is_supported=False, shared_bytes=48 * _KIB, l2_bytes=4 * _MIB)
_AMPERE = Target(
    "sm_80",
    "Ampere",
    matrix_types=("tf32", *_HALVES, "int8"),
    matrix_instruction="mma",
    shared_bytes=163 * _KIB,
    l2_bytes=40 * _MIB,
)
_SMALL_AMPERE = replace(_AMPERE, arch="sm_86", shared_bytes=99 * _KIB, l2_bytes=6 * _MIB)
_ADA = replace(
    _SMALL_AMPERE, arch="sm_89", generation="Ada", matrix_types=(*_AMPERE.matrix_types, "float8"), l2_bytes=48 * _MIB
)
_HOPPER = replace(
    _ADA,
    arch="sm_90",
    generation="Hopper",
    matrix_instruction="wgmma",
    shared_bytes=227 * _KIB,
    l2_bytes=50 * _MIB,
    has_tma=True,
    has_dependent_launch=True,
)
_BLACKWELL = replace(
    _HOPPER,
    arch="sm_100",
    generation="Blackwell",
    matrix_types=(*_HOPPER.matrix_types, "float4"),
    matrix_instruction="tcgen05",
    tensor_memory_columns=512,
    l2_bytes=126 * _MIB,
)
_SMALL_BLACKWELL = replace(
    _BLACKWELL,
    arch="sm_120",
    matrix_instruction="mma",
    shared_bytes=99 * _KIB,
    tensor_memory_columns=0,
    l2_bytes=96 * _MIB,
)
GPUS = (_AMPERE, _SMALL_AMPERE, _ADA, _HOPPER, _BLACKWELL, _SMALL_BLACKWELL)


def target_of(arch: str) -> Target:
    """The row for a `Device.arch`. A GPU without a row of its own takes that of the latest one before it."""
    if not arch.startswith("sm_"):
        return CPU
    earlier = [row for row in GPUS if _number(row.arch) <= _number(arch)]
    return replace(earlier[-1] if earlier else _OLDER, arch=arch)


def _number(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


@dataclass(frozen=True)
class Dot:
    """How a kernel multiplies two tiles. Sums are always in fp32."""

    dtype: str  # of the operands of `tl.dot`, by its name in torch and in Triton
    precision: str  # its `input_precision`: "ieee", "tf32" or "tf32x3"
    planes: int = 0  # fp32 operands that are split into this many scaled fp16 planes are as exact, and faster

    @property
    def operand_bytes(self) -> int:
        return 2 if self.dtype in _HALVES else 4


def dot_for(target: Target, left: str, right: str, *, may_round: bool = False) -> Dot:
    """The fastest way that is as exact as the reference, which `may_round` fp32 operands to TF32.

    The types are named as in torch: "bfloat16" and "torch.bfloat16" are the same.
    """
    left, right = left.removeprefix("torch."), right.removeprefix("torch.")
    if left == right and left in _HALVES:
        return Dot(left, "ieee")
    if "tf32" not in target.matrix_types:
        return Dot("float32", "ieee")
    return Dot("float32", "tf32", planes=1) if may_round else Dot("float32", "tf32x3", planes=2)

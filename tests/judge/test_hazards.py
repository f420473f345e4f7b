"""Machine code in which a matmul's operand is overwritten while the matmul may still read it."""

from types import SimpleNamespace

import pytest

from kopt.hw import hazards
from kopt.judge.candidate.building import Builder, Launch
from kopt.records import Device, Reason

LOOP = """
LDS R8, [R0]
HGMMA.64x128x8.F32.TF32 R24, R8, gdesc[UR8], R24, gsb0
WARPGROUP.DEPBAR.LE gsb0, 0x1
{before}
HGMMA.64x128x8.F32.TF32 R24, R12, gdesc[UR8], R24, gsb0
WARPGROUP.DEPBAR.LE gsb0, {pending}
{after}
@P0 BRA 0x0
WARPGROUP.DEPBAR.LE gsb0, 0x0
MOV R12, RZ
EXIT
"""


def listing(before="NOP", pending="0x1", after="NOP"):
    lines = LOOP.format(before=before, pending=pending, after=after).strip().splitlines()
    return "\n".join(f"  /*{16 * place:04x}*/  {line} ;  /* 0x0000000000007918 */" for place, line in enumerate(lines))


@pytest.mark.parametrize(
    ("parts", "races"),
    [
        ({}, False),
        ({"before": "LDS R13, [R0]"}, False),  # the wait before it has retired the last turn's matmul
        ({"after": "LDS R13, [R0]"}, True),
        ({"after": "LDS R13, [R0]", "pending": "0x0"}, False),
        ({"pending": "0x2"}, True),  # the next turn's first load
        ({"after": "@!P1 LOP3.LUT R15, R1, 0x1, RZ, 0xc0, !PT"}, True),
        ({"after": "SHFL.BFLY PT, R14, R1, 0x1, 0x1f"}, True),
        ({"after": "IMAD.WIDE R11, R1, 0x4, R2"}, True),
        ({"after": "LDSM.16.M88.4 R9, [R0]"}, True),
        ({"after": "LDS.64 R10, [R0]"}, False),
        ({"after": "STS [R12], R13"}, False),
        ({"after": "FADD R16, R12, R13"}, False),
    ],
)
def test_a_write_counts_only_while_its_register_is_being_read(parts, races):
    assert hazards.overwrites_an_operand(listing(**parts)) is races


@pytest.mark.parametrize("may_race", [False, True])
def test_a_kernel_that_races_is_refused_unless_it_is_the_users_own(tmp_path, monkeypatch, may_race):
    monkeypatch.setattr(hazards, "has_register_race", lambda _: True)
    launch = Launch("mm", lambda: SimpleNamespace(metadata=None), is_autotuned=False, may_race=may_race)
    (fault,) = Builder(Device("cpu", "any"), str(tmp_path)).look_up([launch])
    assert (fault.failure.reason is Reason.RACE, fault.is_certain) == (not may_race, not may_race)

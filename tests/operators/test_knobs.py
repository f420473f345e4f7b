"""The knobs of a user's own operator, given the launches that it was seen to make."""

import pytest

from kopt.engine.search.knobs import space_of
from kopt.engine.search.knobs.original import first_candidate
from kopt.records.calls import SeenLaunch
from tests.operators.samples import INPUTS, operator, task_of

BY_META = "twice_kernel[lambda meta: (triton.cdiv(len(x), meta['BLOCK']),)]"
LOOPING = """
@triton.jit
def total_kernel(x, y, n, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        total += tl.load(x + i, i < n, 0.0)
    tl.store(y, tl.sum(total))
"""
TUNABLE = {
    "a dict": f"CONFIG = {{'BLOCK': 256}}\ndef twice(x):\n    {BY_META}(x, x, len(x), **CONFIG)",
    "a dataclass": (
        "@dataclass\nclass Tiles:\n    block: int = 256\nTILES = Tiles()\n"
        "def twice(x):\n    twice_kernel[(triton.cdiv(len(x), TILES.block),)](x, x, len(x), TILES.block)"
    ),
    "a config": f"TILES = triton.Config({{'BLOCK': 256}})\ndef twice(x):\n    {BY_META}(x, x, len(x), **TILES.kwargs)",
    "a cap that a loop makes up for": (
        f"{LOOPING}def twice(x):\n    total_kernel[(1,)](x, x, len(x), min(triton.next_power_of_2(len(x)), 256))"
    ),
    "a kernel that is chosen at the call": (
        "@triton.jit\ndef idle_kernel(x, y, n, BLOCK: tl.constexpr):\n"
        "    tl.store(y + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0)\n"
        "def twice(x, idle=False):\n    chosen = idle_kernel if idle else twice_kernel\n"
        "    chosen[(triton.cdiv(len(x), 256),)](x, x, len(x), 256)"
    ),
    "a compiled handle": (
        "def twice(x):\n    compiled = twice_kernel.warmup(x, x, len(x), BLOCK=256, grid=(1,))\n"
        "    compiled[(triton.cdiv(len(x), 256), 1, 1)](x, x, len(x), 256)"
    ),
}


def candidate(tmp_path, *parts, launcher, block=256):
    task = task_of(tmp_path, operator(*parts, launcher=launcher))
    kernel = "total_kernel" if "total_kernel" in launcher else "twice_kernel"
    return first_candidate(task.source, task.entry, [SeenLaunch(kernel, 0, {"BLOCK": block, "num_warps": 4})])


def with_blocks_of(size, source):
    space = space_of(source)
    return space.render(tuple(size if knob.kind == "block" else knob.initial for knob in space.knobs))


@pytest.mark.parametrize("name", TUNABLE)
def test_a_block_size_moves_wherever_it_is_written(tmp_path, name):
    source = candidate(tmp_path, INPUTS, launcher=TUNABLE[name])
    assert "256" in source and with_blocks_of(64, source) == source.replace("256", "64")


def test_a_size_that_must_cover_a_row_is_no_knob(tmp_path):
    launcher = "def twice(x):\n    twice_kernel[(1,)](x, x, len(x), min(triton.next_power_of_2(len(x)), 256))"
    assert [knob.name for knob in space_of(candidate(tmp_path, INPUTS, launcher=launcher)).knobs] == ["num_warps"]


def test_a_size_that_only_the_files_tests_pass_is_no_knob(tmp_path):
    launcher = f"def twice(x, config):\n    {BY_META}(x, x, len(x), **config)"
    tests = "if __name__ == '__main__':\n    twice(torch.randn(65536), {'BLOCK': 4})"
    assert not space_of(candidate(tmp_path, tests, launcher=launcher, block=4)).knobs


def test_a_branch_that_never_ran_has_no_knob(tmp_path):
    launcher = f"def twice(x):\n    size = 256 if len(x) < 10**6 else 2048\n    {BY_META}(x, x, len(x), size)"
    assert "size = 64 if len(x) < 10**6 else 2048" in with_blocks_of(64, candidate(tmp_path, INPUTS, launcher=launcher))


def test_a_computed_size_is_bounded_and_so_still_follows_the_inputs(tmp_path):
    launcher = f"{LOOPING}def twice(x):\n    total_kernel[(1,)](x, x, len(x), triton.next_power_of_2(len(x)))"
    source = with_blocks_of(64, candidate(tmp_path, INPUTS, launcher=launcher, block=4096))
    assert "min(triton.next_power_of_2(len(x)), 64)" in source

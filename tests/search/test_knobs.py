import ast
import random

import pytest

from kopt.engine.search.knobs import find, space_of, structure_of
from kopt.engine.search.knobs.find import analyse
from kopt.engine.search.tuning.ranges import ladder
from tests.search.landscape import source_of, tables_in

ADD = """
import triton
import triton.language as tl

@triton.jit
def add(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, mask=at < n) + 1, mask=at < n)
"""
MATMUL = """
@triton.jit
def mm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    i, j = tl.program_id(0), tl.program_id(1)
    rows, columns = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(tl.cdiv(K, BK)):
        depth = k * BK + tl.arange(0, BK)
        total += tl.dot(tl.load(a + rows[:, None] * K + depth), tl.load(b + depth[:, None] * N + columns))
    tl.store(c + rows[:, None] * N + columns, total)
"""


def knobs_of(source):
    space = analyse(source)
    return dict(zip((knob.id for knob in space.knobs), space.read(source), strict=True))


def changed(source, **new):
    """The source with new values, which must read back, and leave the structure as it was."""
    space = analyse(source)
    values = tuple(new.get(knob.name, old) for knob, old in zip(space.knobs, space.read(source), strict=True))
    variant = space.render(values)
    assert space.render(space.read(source)) == source
    assert space.read(variant) == values
    assert analyse(variant).structure == space.structure
    return variant


# In each, @ stands for the block size, and # for one less.
LAUNCHERS = [
    "def f(x, n):\n    add[(triton.cdiv(n, @),)](x, n, BLOCK=@)",
    "def f(x, n):\n    add[(triton.cdiv(n, @),)](x, n, @)",
    "def f(x, n):\n    add[((n + #) // @,)](x, n, @)",
    "def f(x, n):\n    add[((n + @ - 1) // @,)](x, n, @)",
    "def f(x, n):\n    count = math.ceil(n / @)\n    grid = (count,)\n    add[grid](x, n, @)",
    "def f(x, n):\n    add[lambda meta: (triton.cdiv(n, meta['BLOCK']),)](x, n, BLOCK=@)",
    "def f(x, n):\n    def grid(meta):\n        return (triton.cdiv(n, meta['BLOCK']),)\n    add[grid](x, n, @)",
    "def f(x, n):\n    size = @\n    add[(triton.cdiv(n, size),)](x, n, size)",
    "SIZE = @\ndef f(x, n):\n    add[(triton.cdiv(n, SIZE),)](x, n, BLOCK=SIZE)",
    "SIZE: int = @\ndef f(x, n):\n    add[(triton.cdiv(n, @),)](x, n, BLOCK=SIZE)",
    "def f(x, n):\n    other, size = 256, @\n    add[(triton.cdiv(n, size),)](x, n, size)",
    "SIZES = (256, @)\ndef f(x, n):\n    other, size = SIZES\n    add[(triton.cdiv(n, size),)](x, n, size)",
    "def f(x, n):\n    parts = torch.empty(cdiv(n, @))\n    add[(cdiv(n, @),)](parts, n, @)",
    "def f(x, n, size=@):\n    add[(triton.cdiv(n, size),)](x, n, size)",
    "def f(x, n, size=256):\n    add[(triton.cdiv(n, size),)](x, n, size)\ndef g(x):\n    f(x, 256, @)",
    "def f(x, n):\n    size = min(@, triton.next_power_of_2(n))\n    add[(triton.cdiv(n, size),)](x, n, size)",
    "def f(x, n):\n    c = dict(BLOCK=@)\n    add[(triton.cdiv(n, c['BLOCK']),)](x, n, **c)",
    "def f(x, n):\n    é = 'größe'; add[(triton.cdiv(n, @),)](x, n, @)",
    "class M:\n    def __init__(self):\n        self.b = @\n"
    "    def forward(self, x, n):\n        add[(triton.cdiv(n, self.b),)](x, n, self.b)",
    "class M:\n    B = @\n    def forward(self, x, n):\n        add[(triton.cdiv(n, self.B),)](x, n, self.B)",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_block_size_moves_with_its_grid(launcher, newline):
    def spelled(size):
        return (ADD + launcher.replace("@", str(size)).replace("#", str(size - 1))).replace("\n", newline)

    assert knobs_of(spelled(256)) == {"add.BLOCK": 256, "add.num_warps": 4}
    assert changed(spelled(256), BLOCK=1024) == spelled(1024)


@pytest.mark.parametrize("default", ["BLOCK: tl.constexpr = 256", "BLOCK: tl.constexpr = SIZE"])
def test_a_kernels_own_default(default):
    source = "SIZE = 256" + ADD.replace("BLOCK: tl.constexpr", default) + "add[(triton.cdiv(n, 256),)](x, n)"
    assert changed(source, BLOCK=64).count("64") == 2


def test_a_global_that_the_kernel_reads():
    source = "BLOCK = tl.constexpr(256)" + ADD.replace(", BLOCK: tl.constexpr", "") + "add[(cdiv(n, BLOCK),)](x, n)"
    assert changed(source, BLOCK=64) == source.replace("256", "64")


def test_equal_literals_in_a_grid_follow_their_own_axes():
    source = MATMUL + "mm[(triton.cdiv(p, 32), triton.cdiv(q, 32))](a, b, c, p, q, 32, 32, 32, 32)"
    assert changed(source, BM=64, BN=128, BK=16, num_warps=8, num_stages=2).endswith(
        "mm[(triton.cdiv(p, 64), triton.cdiv(q, 128))](a, b, c, p, q, 32, 64, 128, 16, num_warps=8, num_stages=2)"
    )


def test_literals_that_cannot_be_told_apart_move_together():
    source = (
        MATMUL.replace("tl.program_id(1)", "tl.program_id(0)") + "mm[(cdiv(p, 32) * cdiv(q, 32),)](*v, BM=32, BN=32)"
    )
    assert "32" not in changed(source, BM=64, BN=64).splitlines()[-1]
    assert len([name for name in knobs_of(source) if ".B" in name]) == 1


@pytest.mark.parametrize(
    "call",
    ["(x, n, 256)", "(\n    x,\n    n,\n    BLOCK=(256),  # a size :)\n)", "(x, n, 256, num_warps=2)", "(x, n, 256,)"],
)
def test_options_are_added_or_replaced(call):
    tree = ast.parse(changed(ADD + "add[(cdiv(n, 256),)]" + call, num_warps=8))
    assert [word.value.value for word in tree.body[-1].value.keywords if word.arg == "num_warps"] == [8]


def test_no_option_is_added_beside_unknown_keywords():
    assert knobs_of(ADD + "def f(x, n, **more):\n    add[(cdiv(n, 256),)](x, n, 256, **more)") == {"add.BLOCK": 256}


@pytest.mark.parametrize(
    ("name", "grid"),
    [("N", "rows"), ("HEAD_DIM", "x.numel() // 64"), ("BLOCK_SIZE", "rows"), ("GROUP_SIZE", "cdiv(n, 64)")],
)
def test_a_true_size_is_no_knob(name, grid):
    source = ADD.replace("BLOCK", name) + f"add[({grid},)](x, n, 64)"
    assert list(knobs_of(source)) == ["add.num_warps"]


def test_a_block_that_must_cover_its_row_is_no_knob():
    source = ADD.replace("tl.program_id(0) * BLOCK", "tl.program_id(0) * n") + "add[(rows,)](x, n, 1024)"
    assert list(knobs_of(source)) == ["add.num_warps"]


def test_a_constant_that_two_kernels_share_is_one_knob():
    source = ADD + ADD.replace("add", "again") + "B = 64\nadd[(cdiv(n, B),)](x, n, B)\nagain[(cdiv(n, B),)](x, n, B)"
    (knob,) = [knob for knob in analyse(source).knobs if knob.kind == "block"]
    assert knob.kernels == ("add", "again")


@pytest.mark.parametrize(
    ("before", "configs"),
    [
        ("", "[triton.Config({'BLOCK': 64}, num_warps=2), triton.Config({'BLOCK': 512}, num_warps=2)]"),
        ("", "[triton.Config({'BLOCK': b}, num_warps=w) for b in (64, 512) for w in [2]]"),
        ("LISTED = [triton.Config(dict(BLOCK=b), w) for b, w in [(64, 2), (512, 2)]]", "LISTED"),
        (
            "def listed():\n    found = []\n    for b in [64, 512]:\n"
            "        found.append(triton.Config({'BLOCK': b}, num_warps=2))\n    return found",
            "listed()",
        ),
    ],
)
def test_an_autotune_list_is_pinned(before, configs):
    decorated = ADD.replace("@triton.jit", f"{before}\n@triton.autotune(configs={configs}, key=['n'])\n@triton.jit")
    source = decorated + "add[lambda meta: (cdiv(n, meta['BLOCK']),)](x, n)"
    assert set(knobs_of(source).values()) == {None}
    assert [preset["BLOCK"] for preset in analyse(source).presets["add"]] == [64, 512]
    pinned = """[triton.Config({"BLOCK": 128}, num_warps=8, num_stages=3)]"""
    assert changed(source, BLOCK=128, num_warps=8, num_stages=3) == source.replace(f"={configs}", f"={pinned}")


def test_pinning_keeps_a_hook():
    configs = "[triton.Config({'BLOCK': b}, pre_hook=clear) for b in (64, 128)]"
    source = ADD.replace("@triton.jit", f"@triton.autotune({configs}, ['n'])\n@triton.jit") + "add[grid](x, n)"
    assert "num_stages=3, pre_hook=clear)]" in changed(source, BLOCK=32, num_warps=4, num_stages=3)


def test_a_table_lists_the_only_knobs_of_its_kernel():
    source = ADD + (
        'ADD_KNOBS = {"BLOCK": 128, "MODE": "fast", "EVEN": True}\n'
        'ADD_CHOICES = {"BLOCK": (96, 128), "MODE": ("fast", "exact")}\n'
        "ADD_PRESETS = [dict(BLOCK=96)]\n"
        "add[grid](x, n, num_warps=2, **ADD_KNOBS)"
    )
    space = analyse(source)
    assert [ladder(knob, gpu=True) for knob in space.knobs] == [(96, 128), (True,), ("fast", "exact")]
    assert space.presets == {"ADD": [{"BLOCK": 96}]}
    assert '{"BLOCK": 96, "MODE": "exact", "EVEN": True}' in changed(source, BLOCK=96, MODE="exact")


def test_a_cpu_has_larger_blocks_and_no_warps():
    block, warps = analyse(ADD + "add[(cdiv(n, 256),)](x, n, 256)").knobs
    assert ladder(warps, gpu=False) == (4,)
    assert ladder(block, gpu=False)[0] == 1
    assert ladder(block, gpu=False)[-1] > ladder(block, gpu=True)[-1]


def test_structure_ignores_prose_and_layout_but_not_code():
    source = ADD + "add[(cdiv(n, 256),)](x, n, 256)"
    restyled = '"""Adds."""' + ADD + "add[(cdiv(n, 512), )](  # launch\n  x, n, 512,\n  num_warps = 8)"
    assert structure_of(restyled) == structure_of(source)
    assert structure_of(source.replace("+ 1,", "+ 2,")) != structure_of(source)
    assert structure_of(source.replace("cdiv(n, 256)", "cdiv(n, 512)")) != structure_of(source)


@pytest.mark.parametrize("source", ["", "def (", "x = '\0'", "x = " + "1 + " * 5000 + "1"], ids=range(4))
def test_what_cannot_be_read_has_no_knobs(source):
    assert space_of(source).knobs == ()
    assert space_of(source).render(()) == source


def test_variants_of_a_large_file_are_not_parsed_again(monkeypatch):
    source = source_of([f"add{number}" for number in range(20)], tag="large")
    space = space_of(source)
    monkeypatch.setattr(find, "parse", None)
    rng = random.Random(0)
    for _ in range(5):
        values = tuple(rng.choice(ladder(knob, gpu=True)) for knob in space.knobs)
        variant = space.render(values)
        assert structure_of(variant) == space.structure
        assert tuple(tables_in(variant)[knob.site.lower()][knob.name] for knob in space.knobs) == values

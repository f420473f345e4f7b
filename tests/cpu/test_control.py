import pytest
import torch
import triton
import triton.language as tl

from kopt.hw.cpu import UnsupportedOp


@triton.jit(noinline=True)
def next_collatz(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def collatz(out):
    n = tl.program_id(0)
    if n == 0:
        return
    steps, older, newer = 0, tl.zeros((4,), tl.int32), tl.arange(0, 4)
    while n != 1:
        n, steps = next_collatz(n), steps + 1
        older, newer = newer, older + newer
    tl.store(out + tl.program_id(0) * 4 + tl.arange(0, 4), older + steps)


def test_early_returns_calls_and_while_loops():
    out = torch.full((7, 4), -1, dtype=torch.int32)
    collatz[(7,)](out)
    steps_and_fibonacci = [(0, 0), (1, 1), (7, 13), (2, 1), (5, 5), (8, 21)]
    assert out.tolist() == [[-1] * 4] + [[n + k * fib for k in range(4)] for n, fib in steps_and_fibonacci]


@triton.jit
def square_if_negative(x):
    if x < 0:
        return x * x
    else:  # noqa: RET505 (Triton wants both branches here)
        return x


@triton.jit
def mapped(values):
    at = values + tl.arange(0, 4)
    tl.store(at, tl.map_elementwise(square_if_negative, tl.load(at)))


def test_map_elementwise():
    values = torch.tensor([-3.0, 2, -0.5, 0])
    mapped[(1,)](values)
    assert values.tolist() == [9, 2, 0.25, 0]


@triton.jit(debug=True)
def checked(values):
    x = tl.load(values + tl.arange(0, 4))
    tl.assume(tl.program_id(0) >= 0)
    tl.device_assert(x >= 0, 'no "negative" {values} \\ %s')
    tl.device_print('x "%s"', tl.sum(x))


def test_assertions_and_printing_keep_their_text(capfd):
    checked[(1,)](torch.arange(4))
    assert 'x "%s": 6\n' in capfd.readouterr().out
    with pytest.raises(RuntimeError, match=r'checked: no "negative" \{values\} \\ %s'):
        checked[(1,)](torch.arange(4) - 1)


@triton.jit
def with_assembly(values):
    tl.store(values, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(values)], tl.int32, True, 1))


def test_an_unsupported_op_is_named():
    with pytest.raises(UnsupportedOp, match="elementwise_inline_asm"):
        with_assembly[(1,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def unrolled(values, STEPS: tl.constexpr):
    at = tl.arange(0, 16)
    x, offsets = tl.load(values + at), at
    for _ in tl.static_range(STEPS):
        x, offsets = x * 3 + 1, offsets + at
    tl.store(values + offsets % 16, x)


def test_long_unrolled_chains():
    values = torch.arange(16, dtype=torch.int32)
    expected = values
    for _ in range(400):
        expected = expected * 3 + 1
    unrolled[(1,)](values, 400)
    assert torch.equal(values, expected)

import itertools

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def grid_of(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def merge_moments(mean_a, m2_a, count_a, mean_b, m2_b, count_b):
    delta, count = mean_b - mean_a, count_a + count_b
    return mean_a + delta * count_b / count, m2_a + m2_b + delta * delta * count_a * count_b / count, count


@triton.jit
def statistics(source, out, AXIS: tl.constexpr, KEPT: tl.constexpr):
    x = tl.load(source + grid_of(8, 256))
    mean, m2, count = tl.reduce((x, tl.zeros_like(x), tl.full(x.shape, 1, tl.float32)), AXIS, merge_moments)
    results = (mean, m2 / count, tl.argmax(tl.floor(x), AXIS), tl.min(x, AXIS), tl.sum(x > 0, AXIS) + tl.sum(x))
    for row in tl.static_range(5):
        tl.store(out + row * KEPT + tl.arange(0, KEPT), results[row])


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_with_several_operands(axis):
    x = torch.randn(8, 256)
    out = torch.zeros(5, x.shape[1 - axis])
    statistics[(1,)](x, out, axis, out.shape[1])
    expected = [
        x.mean(axis),
        x.var(axis, correction=0),
        x.floor().argmax(axis),
        x.amin(axis),
        (x > 0).sum(axis) + x.sum(),
    ]
    torch.testing.assert_close(out, torch.stack(expected), rtol=1e-5, atol=1e-4)


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def recurrence(scales, shifts, out, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    at = tl.reshape(tl.arange(0, 512), (4, 8, 16))
    _, states = tl.associative_scan((tl.load(scales + at), tl.load(shifts + at)), AXIS, compose, reverse=REVERSE)
    tl.store(out + at, states)


@pytest.mark.parametrize(("axis", "reverse"), [(1, False), (2, True)])
def test_scan_keeps_the_order_of_its_operands(axis, reverse):
    scales, shifts, out, expected = torch.rand(4, 4, 8, 16)
    recurrence[(1,)](scales, shifts, out, axis, reverse)
    state = 0
    for step in range(out.shape[axis])[:: -1 if reverse else 1]:
        state = state * scales.select(axis, step) + shifts.select(axis, step)
        expected.select(axis, step).copy_(state)
    torch.testing.assert_close(out, expected)


@triton.jit
def matmul(
    a, b, c, sizes, a_strides, b_strides, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, MODE: tl.constexpr
):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depths = tl.arange(0, BK)
    a += (rows % sizes[0])[:, None] * a_strides[0] + depths[None, :] * a_strides[1]
    b += depths[:, None] * b_strides[0] + columns[None, :] * b_strides[1]
    total = tl.zeros((BM, BN), c.dtype.element_ty)
    for k in range(0, sizes[2], BK):
        left = tl.load(a, depths[None, :] < sizes[2] - k, other=0)
        right = tl.load(b, (depths[:, None] < sizes[2] - k) & (columns[None, :] < sizes[1]), other=0)
        total = tl.dot(left, right, total, input_precision=MODE, out_dtype=total.dtype)
        a += BK * a_strides[1]
        b += BK * b_strides[0]
    mask = (rows[:, None] < sizes[0]) & (columns[None, :] < sizes[1])
    tl.store(c + rows[:, None] * sizes[1] + columns[None, :], total, mask)


@pytest.mark.parametrize(
    ("dtype", "total", "tile", "transposed", "precision"),
    [
        (torch.float32, torch.float32, (32, 128, 16), "", "ieee"),
        (torch.float32, torch.float32, (16, 32, 32), "ab", "bf16x3"),
        (torch.float32, torch.float32, (2, 4, 8), "b", "tf32"),
        (torch.float16, torch.float16, (16, 16, 16), "b", "ieee"),
        (torch.bfloat16, torch.float32, (16, 64, 32), "a", "ieee"),
        (torch.bfloat16, torch.float32, (64, 128, 64), "b", "ieee"),
        (torch.float64, torch.float64, (16, 64, 16), "b", "ieee"),
        (torch.int8, torch.int32, (32, 32, 32), "", "ieee"),
    ],
)
def test_dot(dtype, total, tile, transposed, precision):
    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((70, 75), (75, 150)))
    a, b = (x.T.contiguous().T if name in transposed else x for name, x in (("a", a), ("b", b)))
    c = torch.zeros(70, 150, dtype=total)
    grid = (triton.cdiv(70, tile[0]), triton.cdiv(150, tile[1]))
    matmul[grid](a, b, c, (70, 150, 75), a.stride(), b.stride(), *tile, precision)
    assert torch.equal(c.double(), a.double() @ b.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_zeros_still_meet_what_is_not_finite(dtype):
    a, b = (torch.randint(1, 5, shape).to(dtype) for shape in ((64, 128), (128, 128)))
    a[21:], b[70, 100], c = 0, torch.inf, torch.zeros(64, 128)
    a[40, 0] = 1  # alone in its row, and behind rows that hold nothing
    b = b.T.contiguous().T
    matmul[(1, 1)](a, b, c, (64, 128, 128), a.stride(), b.stride(), 64, 128, 64, "ieee")
    torch.testing.assert_close(c, (a[:, :, None].float() * b.float()).sum(1), equal_nan=True, atol=0, rtol=0)


@triton.jit
def ragged_matmul(a, b, c, first, end, a_strides, OTHER: tl.constexpr):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    inside, at = (rows >= first) & (rows < end), grid_of(32, 32)
    total = tl.dot(tl.load(a + rows * a_strides[0] + columns * a_strides[1], inside, OTHER), tl.load(b + at))
    tl.store(c + at, total)
    tl.store(c + 1024 + at, total + tl.load(b + at, inside, 5.0), inside)


@pytest.mark.parametrize(("dtype", "other"), [(torch.float32, 0.0), (torch.bfloat16, 0.0), (torch.float32, 2.0)])
def test_masked_rows_of_a_dot_are_neither_read_nor_written(dtype, other):
    for (first, end), is_turned in itertools.product([*((0, end) for end in range(33)), (3, 20), (3, 32)], (0, 1)):
        a, b = torch.randint(-4, 5, (2, 32, 32)).to(dtype)
        a, c, b[7, 9] = a.T if is_turned else a, torch.ones(2, 32, 32), torch.inf if end % 3 == 0 else 1
        a[:first] = a[end:] = torch.nan
        ragged_matmul[(1,)](a, b, c, first, end, a.stride(), other)
        total = (a.float().nan_to_num(other)[:, :, None] * b.float()).sum(1)
        wanted = torch.stack([total, torch.where(a.isnan(), 1, total + b)])
        torch.testing.assert_close(c, wanted, equal_nan=True, atol=0, rtol=0)


@triton.jit
def batched_gram(source, out):
    at = tl.arange(0, 2)[:, None, None] * 256 + grid_of(16, 16)[None, :, :]
    x = tl.load(source + at)
    tl.store(out + at, tl.dot(x, tl.permute(x, (0, 2, 1))))


def test_batched_dot_with_a_transpose_over_its_own_input():
    x = torch.randn(2, 16, 16)
    expected = x @ x.mT
    batched_gram[(1,)](x, x)
    torch.testing.assert_close(x, expected)


@triton.jit
def attention(q, k, v, out, n):
    rows = tl.program_id(0) * 16 + tl.arange(0, 16)
    features = tl.arange(0, 32)[None, :]
    queries = tl.load(q + rows[:, None] * 32 + features, rows[:, None] < n)
    peak, mass, total = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32), tl.zeros_like(queries)
    for start in range(0, tl.program_id(0) * 16 + 16, 16):
        keys = start + tl.arange(0, 16)
        at, inside = keys[:, None] * 32 + features, keys[:, None] < n
        scores = tl.dot(queries, tl.load(k + at, inside).T)
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay[:, None] + tl.dot(weights, tl.load(v + at, inside))
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * 32 + features, total / mass[:, None], rows[:, None] < n)


def test_causal_attention():
    q, k, v, out = torch.randn(4, 1, 50, 32)
    attention[(4,)](q, k, v, out, 50)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1))


@triton.jit
def rearrange(source, out):
    at = tl.arange(0, 16)
    x = tl.load(source + at)
    even, odd = tl.split(tl.reshape(x, (8, 2)))
    tl.store(out + at, tl.sort(x))
    tl.store(out + 16 + at, tl.flip(x, 0))
    tl.store(out + 32 + at, tl.gather(x, x, 0))
    tl.store(out + 48 + at, tl.histogram(x, 16, mask=at < 12))
    tl.store(out + 64 + at, tl.interleave(odd, even))
    tl.store(out + 80 + at, tl.cat(even, odd, can_reorder=True))


def test_rearrangements():
    x, out = torch.randint(16, (16,), dtype=torch.int32), torch.zeros(6, 16, dtype=torch.int32)
    rearrange[(1,)](x, out)
    expected = [x.sort().values, x.flip(0), x[x], x[:12].bincount(minlength=16), x.view(8, 2).flip(1).flatten()]
    assert torch.equal(out[:5], torch.stack(expected).int())
    assert torch.equal(out[5].sort().values, x.sort().values)

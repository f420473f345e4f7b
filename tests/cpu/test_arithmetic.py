import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, float("inf"), -float("inf"), float("nan"), 1e-40, 88.7, 88.8, 3e38])
BLOCK = tl.constexpr(256)


def spread_of_floats(count=1 << 13):
    sizes = torch.cat([10 ** torch.empty(count // 2).uniform_(-12, 3), torch.rand(count // 2) * 5])
    values = sizes * torch.randn(count).sign()
    values[: len(SPECIAL)] = SPECIAL
    return values


def apply(kernel, rows, *inputs, dtype=None):
    """Runs a kernel that writes `rows` results for each element of its inputs."""
    count = len(inputs[0])
    out = torch.zeros(rows, count, dtype=dtype or inputs[0].dtype)
    kernel[(count // BLOCK.value,)](out, count, *inputs)
    return out


@triton.jit
def put(out, count, results):
    for row in tl.static_range(len(results)):
        tl.store(out + row * count + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), results[row])


@triton.jit
def get(pointer):
    return tl.load(pointer + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))


@triton.jit
def common_functions(out, count, source):
    x = get(source)
    put(out, count, (tl.exp(x), tl.exp2(x), tl.log(x), tl.log2(x), tl.erf(x), tl.sin(x), tl.cos(x), tl.sqrt(x)))
    put(out + 8 * count, count, (tl.rsqrt(x), tl.floor(x), tl.ceil(x), tl.abs(x), libdevice.tanh(x)))
    put(out + 13 * count, count, (libdevice.expm1(x), libdevice.log1p(x), libdevice.log10(x), libdevice.rint(x)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 4e-7), (torch.float64, 1e-14)])
def test_common_functions_are_accurate_to_a_few_last_places(dtype, tolerance):
    names = "exp exp2 log log2 erf sin cos sqrt rsqrt floor ceil abs tanh expm1 log1p log10 round"
    x = spread_of_floats().to(dtype)
    for name, actual in zip(names.split(), apply(common_functions, 17, x), strict=True):
        expected = getattr(torch, name)(x.double()).to(dtype)
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=2e-38, equal_nan=True, msg=f"{name}: {{}}".format
        )


@triton.jit
def rare_functions(out, count, source):
    x = get(source)
    put(out, count, (libdevice.erfinv(x), libdevice.erfcx(x * 40), libdevice.cyl_bessel_i0(x * 9), libdevice.asin(x)))
    put(out + 4 * count, count, (libdevice.pow(x + 1, x), libdevice.atan2(x, 0.5), libdevice.fmod(x, 0.25)))
    put(out + 7 * count, count, (libdevice.isnan(tl.log(x)), libdevice.isinf(x * 1e38 * 9), libdevice.signbit(x) != 0))


def test_rare_functions():
    x = torch.linspace(-0.999, 0.999, 256)
    special = torch.special
    expected = [x.erfinv(), special.erfcx(x * 40), special.i0(x * 9), x.asin(), (x + 1) ** x]
    expected += [x.atan2(torch.tensor(0.5)), x.fmod(0.25), x < 0, (x * 1e38 * 9).isinf(), x < 0]
    torch.testing.assert_close(apply(rare_functions, 10, x), torch.stack(expected), rtol=2e-5, atol=1e-7)


@triton.jit
def extremes(out, count, left, right):
    a, b = get(left), get(right)
    put(out, count, (tl.maximum(a, b), tl.minimum(a, b), tl.maximum(a, b, tl.PropagateNan.ALL), a != b, a <= b))
    put(out + 5 * count, count, (tl.clamp(a, -1, 1, tl.PropagateNan.ALL), tl.maximum(a, 0.0)))


def test_nan_is_dropped_or_kept_as_asked():
    a, b = (SPECIAL[torch.randint(len(SPECIAL), (1024,))] for _ in range(2))
    expected = [a.fmax(b), a.fmin(b), a.maximum(b), a != b, a <= b, a.clamp(-1, 1), a.fmax(torch.zeros(1))]
    torch.testing.assert_close(apply(extremes, 7, a, b), torch.stack(expected), rtol=0, atol=0, equal_nan=True)


@triton.jit
def integer_ops(out, count, left, right):
    a, b = get(left), get(right)
    put(out, count, (a + b, a * b, a // b, a % b, a >> (b & 7), a << (b & 7), tl.maximum(a, b), a < b, a // 7))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_and_truncate_and_dividing_by_zero_does_not_crash(dtype):
    limits = torch.iinfo(dtype)
    a, b = (torch.randint(limits.min + 1, limits.max, (256,), dtype=dtype) for _ in range(2))
    b[:128] = torch.randint(max(limits.min, -9), 9, (128,))
    defined = b != 0
    actual = apply(integer_ops, 9, a, b)[:, defined]
    a, b = a[defined], b[defined]
    expected = [a + b, a * b, a.div(b, rounding_mode="trunc"), a.fmod(b), a >> (b & 7), a << (b & 7)]
    expected += [a.maximum(b), a < b, a.div(7, rounding_mode="trunc")]
    assert torch.equal(actual, torch.stack(expected))


@triton.jit
def narrow(out, count, source, stored):
    x = get(source)
    put(stored, count, (x.to(stored.dtype.element_ty),))
    put(out, count, (x.to(stored.dtype.element_ty).to(tl.float32) * 2, get(stored).to(tl.float32)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_to_nearest_even(dtype):
    bits = torch.arange(1 << 8 * dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    exact = bits.view(dtype).float()
    x = torch.cat([exact, exact / 2 + exact.roll(1) / 2, spread_of_floats()])
    largest = torch.finfo(dtype).max
    expected = (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype).float()
    stored = torch.zeros(len(x), dtype=dtype)
    doubled, reloaded = apply(narrow, 2, x, stored)
    for actual, wanted in ((stored.float(), expected), (reloaded, expected), (doubled, expected * 2)):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)


@triton.jit
def half_arithmetic(out, count, left, right):
    a, b = get(left), get(right)
    put(out, count, ((a * b + a) * 0.3, a.to(tl.int16, bitcast=True).to(a.dtype, bitcast=True)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_after_each_op(dtype):
    a, b = torch.randn(2, 256).to(dtype)
    expected = torch.stack([(a * b + a) * torch.tensor(0.3, dtype=dtype), a])
    assert torch.equal(apply(half_arithmetic, 2, a, b), expected)


@triton.jit
def random_numbers(out, count, offsets):
    put(out, count, (tl.rand(7, get(offsets)), tl.randn(7, get(offsets))))


@triton.jit
def philox_bits(out, count, offsets):
    put(out, count, (tl.randint(0, get(offsets)),))


def test_random_numbers():
    offsets = torch.arange(1 << 14, dtype=torch.int32)
    # Philox 4x32-10's published answer for a zero key and counter.
    assert apply(philox_bits, 1, offsets)[0, 0] == 0x6627E8D5
    uniform, normal = apply(random_numbers, 2, offsets, dtype=torch.float32)
    assert 0 <= uniform.min() < 0.01 < 0.99 < uniform.max() < 1
    assert abs(normal.mean()) < 0.05
    assert abs(normal.std() - 1) < 0.05

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def double(source, target, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < n) * 2, at < n)


@pytest.mark.parametrize("shift", [-17, -1, 0, 1, 17])
def test_a_store_does_not_disturb_the_load_that_it_overlaps(shift):
    memory = torch.arange(400.0)
    expected = memory.clone()
    expected[32 + shift : 288 + shift] = memory[32:288] * 2
    double[(1,)](memory[32:], memory[32 + shift :], 256, 256)
    assert torch.equal(memory, expected)


def test_a_store_goes_exactly_where_its_mask_lets_it_even_out_of_bounds():
    memory = torch.zeros(256)
    double[(1,)](torch.ones(256), memory[:10], 13, 256)
    assert memory.tolist() == [2] * 13 + [0] * 243


def test_masked_off_addresses_are_never_touched():
    double[(1,)](torch.empty(0), torch.empty(0), 0, 256)
    source, target = torch.ones(3), torch.zeros(3)
    double[(1,)](source, target, 3, 1 << 20)  # too large for the stack, too
    assert target.tolist() == [2, 2, 2]


@triton.jit
def follow_table(table, flags, out):
    at = tl.arange(0, 4)
    pointers = tl.load(table + at).to(tl.pointer_type(tl.float32))
    tl.store(out + at, tl.load(pointers, tl.load(flags + at), other=-1.0))
    tl.store(flags + at, at > 1)


def test_tables_of_pointers_and_boolean_tensors():
    values, flags, out = torch.randn(4), torch.tensor([True, False, True, True]), torch.zeros(4)
    follow_table[(1,)](torch.tensor([values[3:].data_ptr(), 0, values.data_ptr(), values[1:].data_ptr()]), flags, out)
    assert out.tolist() == [values[3], -1, values[0], values[1]]
    assert flags.tolist() == [False, False, True, True]


@triton.jit
def tally(source, sums, halves, peaks, lock, guarded):
    at = tl.arange(0, 64)
    x = tl.load(source + tl.program_id(0) * 64 + at)
    tl.atomic_add(sums + at % 4, x, at < 60)
    tl.atomic_add(halves + at, (x > 8).to(tl.float16))
    tl.atomic_max(peaks + at, x - 20)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(guarded + at, tl.load(guarded + at) + x)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@pytest.mark.parametrize("threads", [1, 4])
def test_atomics_and_locks_lose_no_update(threads):
    x = torch.randint(10, (2000, 64)).float()
    sums, halves, peaks, guarded = torch.zeros(4), torch.zeros(64).half(), torch.full((64,), -99.0), torch.zeros(64)
    tally[(2000,)](x, sums, halves, peaks, torch.zeros(1, dtype=torch.int32), guarded, num_cpu_threads=threads)
    assert torch.equal(sums, x[:, :60].reshape(-1, 4).sum(0))
    assert torch.equal(halves, (x > 8).sum(0).half())
    assert torch.equal(peaks, x.amax(0) - 20)
    assert torch.equal(guarded, x.sum(0))


@triton.jit
def transpose_by_block_pointers(source, target, rows, columns):
    row = tl.program_id(0) * 16
    reader = tl.make_block_ptr(source, (rows, columns), (columns, 1), (row, 0), (16, 16), (1, 0))
    writer = tl.make_block_ptr(target, (rows, columns), (1, rows), (row, 0), (16, 16), (0, 1))
    for _ in range(0, columns, 16):
        tl.store(writer, tl.load(reader, boundary_check=(0, 1), padding_option="zero"), boundary_check=(0, 1))
        reader, writer = tl.advance(reader, (0, 16)), tl.advance(writer, (0, 16))


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="Triton 3.9 has no block pointers")
def test_block_pointers():
    source, target = torch.randn(40, 50), torch.zeros(50, 40)
    transpose_by_block_pointers[(3,)](source, target, 40, 50)
    assert torch.equal(target, source.T)


@triton.jit
def copy_by_descriptors(reader, target, rows):
    writer = tl.make_tensor_descriptor(target, [rows, 32], [32, 1], [16, 16])
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    writer.store(corner, reader.load(corner) + 1)


def test_descriptors_from_the_host_and_from_the_kernel():
    source, target = torch.randn(20, 24), torch.zeros(20, 32)
    copy_by_descriptors[(2, 2)](TensorDescriptor.from_tensor(source, [16, 16]), target, 20)
    assert torch.equal(target, torch.nn.functional.pad(source, (0, 8)) + 1)


@triton.jit
def scale_channels(values, scales, n, pixels):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(values + at, at < n)
    tl.store(values + at, x * tl.sqrt(tl.load(scales + at // pixels % 3, at < n)), at < n)


@pytest.mark.parametrize("pixels", [2, 63, 65, 200])
def test_a_load_that_is_uniform_in_only_some_programs(pixels):
    values, scales = torch.randn(2, 3, pixels), torch.rand(3)
    expected = values * scales.sqrt()[:, None]
    scale_channels[(triton.cdiv(values.numel(), 64),)](values, scales, values.numel(), pixels)
    torch.testing.assert_close(values, expected)


@triton.jit
def hand_over(flags, out):
    at = tl.arange(0, 4)
    tl.atomic_store(flags + at, tl.atomic_load(flags + at, at < 4) + 1, at < 3)
    tl.store(out, tl.atomic_poll(flags, 1) + 2 * tl.atomic_poll(flags, 9, timeout_ns=1000))
    tl.store(out + 1, tl.fdiv(1.0, 4.0 * tl.load(out), approx=True))


@pytest.mark.skipif(not hasattr(tl, "atomic_poll"), reason="needs Triton 3.9")
def test_atomic_loads_stores_and_polls():
    flags, out = torch.arange(4, dtype=torch.int32), torch.zeros(2)
    hand_over[(1,)](flags, out)
    assert (flags.tolist(), out.tolist()) == ([1, 2, 3, 3], [1, 0.25])


@triton.jit
def hopper_matmul(a, b, out, depth):
    tl.extra.cuda.gdc_wait()
    row, column = tl.program_id(0) * 32, tl.program_id(1) * 16
    total = tl.zeros((32, 16), tl.float32)
    for k in tl.range(0, depth, 16, warp_specialize=True):
        # The first row of `a` is one before the tensor, as a convolution's padding is.
        total = tl.dot(a.load([1, row - 1, k]).reshape(32, 16), b.load([column, k]).T, total)
    tl.extra.cuda.gdc_launch_dependents()
    out.store([row, column], total.to(out.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_kernel_written_for_hopper_runs(dtype):
    a, b, out = torch.randn(2, 40, 24).to(dtype), torch.randn(24, 24).to(dtype), torch.zeros(41, 24, dtype=dtype)
    blocks = ([1, 32, 16], [16, 16], [32, 16])
    descriptors = [TensorDescriptor.from_tensor(each, block) for each, block in zip((a, b, out), blocks, strict=True)]
    hopper_matmul[(2, 2)](*descriptors, 24, launch_pdl=True)
    torch.testing.assert_close(out, (torch.nn.functional.pad(a[1], (0, 0, 1, 0)).float() @ b.float().T).to(dtype))

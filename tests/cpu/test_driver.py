import os
import subprocess
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl
import triton.testing

from kopt.errors import InputError
from kopt.hw import cpu
from kopt.hw.cpu import toolchain


def number_programs(out, scale, BLOCK: tl.constexpr):
    number = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    at = out + number * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) + number * scale)


@pytest.fixture
def kernel():
    """One with nothing compiled yet."""
    return triton.jit(number_programs)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_program_runs_once(kernel, threads):
    out = torch.zeros(7 * 5 * 3, 4096)
    kernel[(7, 5, 3)](out, 0.5, 4096, num_cpu_threads=threads)
    kernel[(7, 0, 3)](out, 0.5, 4096, num_cpu_threads=threads)
    assert torch.equal(out, torch.arange(105)[:, None].expand_as(out) / 2)


def test_gpu_options_and_alignment_cause_no_second_build(kernel, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    builds = []
    build = toolchain.Toolchain.build
    monkeypatch.setattr(toolchain.Toolchain, "build", lambda *a, **k: builds.append(a) or build(*a, **k))
    out = torch.zeros(9)
    compiled = kernel.warmup(out, 16, 4, grid=(2,))
    assert not out.any()
    assert b"number_programs_program" in compiled.asm["so"]
    kernel[(2,)](out[1:], 3, 4, num_warps=8, num_stages=3, maxnreg=128)
    assert out.tolist() == [0] * 5 + [3] * 4
    assert len(builds) == 1


def test_autotune_do_bench_and_launch_hooks(kernel):
    configs = [triton.Config({"BLOCK": 4}, num_warps=warps) for warps in (2, 4)]
    tuned = triton.autotune(configs, key=[], restore_value=["out"])(kernel)
    out = torch.zeros(8)
    tuned[(2,)](out, 2.0)
    assert out.tolist() == [0] * 4 + [2] * 4
    assert triton.testing.do_bench(lambda: tuned[(2,)](out, 2.0), warmup=1, rep=1) > 0

    seen = []
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        tuned[(2,)](out, 2.0)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [metadata.get()["name"] for metadata in seen] == ["number_programs"]


def test_a_tensor_without_memory_is_refused(kernel):
    if torch.cuda.device_count():
        pytest.skip("it would be sent to the GPU's driver")
    with pytest.raises(ValueError, match="tensor on meta"):
        kernel[(1,)](torch.zeros(4, device="meta"), 2.0, 4)


@pytest.mark.parametrize("variable", ["CC", "PATH"])
def test_a_missing_compiler_says_what_to_install(kernel, variable, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(cpu.MissingCompiler, match="apt install gcc"):
        kernel[(1,)](torch.zeros(4), 2.0, 4)


def test_describe_follows_the_settings(monkeypatch):
    monkeypatch.setenv("KOPT_CPU_ISA", "portable")
    assert cpu.describe() == ("kopt-cpu", "portable", torch.get_num_threads())
    monkeypatch.setenv("KOPT_CPU_ISA", "mmx")
    with pytest.raises(InputError, match="KOPT_CPU_ISA is 'mmx'"):
        cpu.describe()


def run_alone(script):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, env=environment, timeout=120)


def test_importing_the_package_is_light():
    run_alone("import sys, kopt.hw.cpu; assert not {'torch', 'triton'} & set(sys.modules)")


@pytest.mark.slow
def test_a_forked_child_launches_on_pytorchs_threads():
    run_alone("""
        import os, torch, triton
        from tests.cpu.test_driver import cpu, number_programs
        cpu.activate()
        if os.fork() == 0:
            torch.set_num_threads(3)
            out = torch.ones(64, 4096) - 1
            before = len(os.listdir("/proc/self/task"))
            triton.jit(number_programs)[(64,)](out, 2.0, 4096)
            os._exit(int(out[63, 0] != 126 or len(os.listdir("/proc/self/task")) != before))
        assert os.wait()[1] == 0
    """)


@pytest.mark.slow
def test_tritons_own_cpu_backend_is_preferred():
    run_alone("""
        import triton
        from kopt.hw import cpu
        class Driver: ...
        triton.backends.backends["cpu"] = triton.backends.Backend(object, Driver)
        cpu.activate()
        assert cpu.describe()[0] == "triton-cpu"
        assert isinstance(triton.runtime.driver.active, Driver)
    """)


@pytest.mark.gpu
def test_launches_follow_their_tensors(kernel):
    tuned = triton.autotune([triton.Config({"BLOCK": 4}, num_warps=w) for w in (2, 4)], [], restore_value=["out"])
    for device in ("cpu", "cuda", "cpu", "cuda"):
        out = torch.zeros(8, device=device)
        kernel[(2,)](out, 2.0, 4)
        tuned(kernel)[(2,)](out, 2.0)
        assert out.tolist() == [0] * 4 + [4] * 4


OFFSET = tl.constexpr(0)


@triton.jit
def put_product(out, value, FACTOR: tl.constexpr = 1):
    tl.store(out, value * FACTOR + OFFSET)


def test_repeated_launches_notice_all_that_needs_another_kernel(monkeypatch):
    out = torch.zeros(1, dtype=torch.float64)
    for value, factor in [(1, 1), (5, 1), (1 << 40, 1), (2.5, 1), (1 << 30, 4), (1 << 30, 8.0)] * 2:
        put_product[lambda meta: (meta["FACTOR"] > 0,)](out, value=value, FACTOR=factor)
        wraps = (value, type(factor)) == (1 << 30, int)
        assert out.item() == (0 if wraps else value * factor)
    narrow = torch.zeros(2, dtype=torch.int8)
    put_product[(1,)](narrow, 5)
    assert narrow.tolist() == [5, 0]
    monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(1))
    with pytest.raises(RuntimeError, match="OFFSET has changed"):
        put_product[(1,)](narrow, 5)

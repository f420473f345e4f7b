"""The real sweeper: it times kernels where they run, and a bad setting costs only its own variant."""

import pytest

from kopt.records import Failure, Measurement, Reason
from tests.judge.bench import python

TASK = python("""
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return (2 * x).sin() + self.calls

    def get_input_sets():
        return [[torch.randn(4096)], [torch.randn(65536)]]
""")
CANDIDATE = python("""
    import os
    from kopt_task import Model

    DOUBLE_KNOBS = {"HOW": "kernel", "SPINS": 0}

    @triton.jit
    def double(x, out, n, SPINS: tl.constexpr):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        y = tl.load(x + i, i < n)
        idle = y
        for _ in range(SPINS):
            idle = tl.sin(idle)
        tl.store(out + i, tl.where(idle == 77.0, 0.0, 2 * y), i < n)

    @triton.jit
    def sine(x, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(x + i, tl.sin(tl.load(x + i, i < n)), i < n)

    def doubled(x):
        if DOUBLE_KNOBS["HOW"] == "torch":
            return 2 * x
        {"raise": lambda: 1 / 0, "abort": os.abort}.get(DOUBLE_KNOBS["HOW"], list)()
        out = torch.zeros_like(x) if DOUBLE_KNOBS["HOW"] == "half" else torch.empty_like(x)
        n = len(x) // 2 if DOUBLE_KNOBS["HOW"] == "half" else len(x)
        double[(triton.cdiv(n, 256),)](x, out, n, DOUBLE_KNOBS["SPINS"])
        return out

    def whole(x):
        out = doubled(x)
        sine[(triton.cdiv(len(x), 256),)](out, len(x))
        return out

    class ModelNew(Model):
        def forward(self, x):
            self.calls += 1
            return whole(x) + self.calls
""")
REPLAYED = CANDIDATE + "from kopt.runtime import replayed\nwhole = replayed(whole)\n"


def sweep(bench, source, *changes):
    sources = [source, *(source.replace(*change, 1) for change in changes)]
    return bench.portal.call(bench.evaluator(TASK).sweep, sources, ("doubled",))


def times(reading, point=1):
    return {(each.kernel, each.launcher): each.time_ms for each in reading[point]}


@pytest.mark.parametrize("source", [CANDIDATE, pytest.param(REPLAYED, marks=pytest.mark.gpu)], ids=["plain", "graph"])
def test_each_kernel_is_timed_at_each_point_and_a_launcher_is_charged_for_its_torch_calls(bench, source):
    base, slow, library = sweep(bench, source, ('"SPINS": 0', '"SPINS": 2000'), ('"kernel"', '"torch"'))
    assert len(base) == 2 and list(times(base)) == [("double", "doubled"), ("sine", "")]
    assert list(times(library)) == [("", "doubled"), ("sine", "")]
    assert times(slow)["double", "doubled"] > 3 * max(times(base)["double", "doubled"], times(slow)["sine", ""]) > 0


def test_a_variant_that_is_wrong_raises_or_crashes_fails_alone(bench):
    changes = [('"kernel"', f'"{how}"') for how in ("half", "raise", "abort", "torch")]
    base, wrong, raising, crashing, library = sweep(bench, CANDIDATE, *changes)
    assert [each.reason for each in (wrong, raising, crashing)] == [
        Reason.WRONG_VALUES,
        Reason.RUNTIME_ERROR,
        Reason.CRASH,
    ]
    assert "`doubled`" in raising.detail
    assert not isinstance(base, Failure) and not isinstance(library, Failure)
    assert isinstance(bench.judge(TASK, CANDIDATE), Measurement)


@pytest.mark.slow
def test_variants_run_on_the_weights_that_a_task_brings(bench):
    task = TASK.replace("self.calls += 1", "pass") + 'def get_weights():\n    return {"calls": torch.tensor([7.0])}\n'
    source = CANDIDATE.replace("self.calls += 1", "assert self.calls == 7")
    readings = bench.portal.call(bench.evaluator(task).sweep, [source, source + "\n"], ("doubled",))
    assert not [each for each in readings if isinstance(each, Failure)]


@pytest.mark.gpu
def test_a_tile_that_does_not_fit_is_known_before_it_runs(bench):
    source = CANDIDATE + python("""
        @triton.jit
        def huge(x, n):
            i, total = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
            for k in range(n):
                total += tl.dot(tl.load(x + i + 16 * k), tl.load(x + i + 32 * k))
            tl.store(x + i, total)

        def whole(x):
            huge[(1,)](x, 99, num_stages=8, num_warps=8)
    """)
    [faults] = bench.portal.call(bench.evaluator(TASK).compile_settings, [source])
    assert list(faults) == ["huge"] and "shared memory" in faults["huge"].detail

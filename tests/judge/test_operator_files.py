"""Other people's files, in real workers. Most need only the step that records their calls."""

from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import torch

from kopt.engine.pools.local.recording import with_calls
from kopt.errors import InputError, UnfitTask
from kopt.judge.task import recorded
from kopt.records import Candidate, Measurement
from tests.operators.samples import INPUTS, LAUNCHER, LAYER, operator, task_of, write

AGAIN = LAUNCHER.replace("twice(x)", "again(x)")


@pytest.fixture
def record(bench, tmp_path):
    """Gives the entry, the shapes of each example's tensors, and all that was chosen."""

    def record(text, **settings):
        task = replace(task_of(tmp_path, text, **settings), calls=str(tmp_path / "calls"))
        task = bench.portal.call(with_calls, task, bench.pool.fork_server, bench.pool.placements[0], AsyncExitStack())
        examples = recorded.examples(task.calls, torch.device("cpu"))
        return task.entry, [tuple(each.tensors[0].shape) for each in examples], recorded.chosen(task.calls)

    return record


def test_top_level_tests_give_the_examples_and_run_once_with_gradients_on(record, tmp_path):
    tests = f"""
        def test():
            print("ran", file=open({str(tmp_path / "runs")!r}, "a"))
            for length in (4096, 512):
                Twice.apply(torch.randn(length, requires_grad=True, device="cuda")).sum().backward()

        result = test()
    """
    for _ in range(2):
        assert record(operator(LAYER, tests))[:2] == ("Twice_apply", [(4096,), (512,)])
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_tests_that_nothing_calls_are_run_and_one_that_fails_costs_only_itself(record):
    tests = """
        import pytest

        def test_broken():
            raise ValueError("no such luck")

        @pytest.mark.parametrize("shape", [(64,), (128,), (8, 4)])
        def test_twice(shape):
            twice(torch.randn(shape))
    """
    _, shapes, chosen = record(operator(tests))
    assert shapes == [(64,), (128,)] and len(chosen.others) == 1
    assert "ValueError: no such luck" in chosen.notes[-1]


def test_an_integer_that_follows_no_size_makes_another_kind_of_call(record):
    launcher = LAUNCHER.replace("(x):", "(x, n, block):").replace("x.numel()", "n").replace("256", "block")
    tests = "for n, block in ((64, 16), (4096, 16), (112, 16), (16, 32)):\n    twice(torch.rand(n), n, block)"
    _, shapes, chosen = record(operator(tests, launcher=launcher))
    assert (shapes, chosen.others) == ([(64,), (4096,), (112,)], (3,))


def test_a_launcher_that_prepares_anothers_input_gives_way(record):
    entry, _, chosen = record(operator(AGAIN, "again(twice(torch.randn(64)))"))
    assert entry == "again" and "The file also calls `twice`" in chosen.notes[0]


def test_a_real_choice_of_launchers_is_listed(record):
    with pytest.raises(InputError, match=r"\(twice, again\); pass --entry"):
        record(operator(AGAIN, "x = torch.randn(64)\ntwice(x)\nagain(x)"))


def test_launchers_that_are_only_timed_or_never_sound_leave_no_choice(record):
    stuck = LAUNCHER.replace("twice(x)", "stuck(x)").replace("return y", "return y * 0")
    tests = "x = torch.randn(64)\nstuck(x)\ntwice(x)\ntriton.testing.do_bench(lambda: again(x))"
    assert record(operator(AGAIN, stuck, tests))[0] == "twice"


def test_a_call_with_useless_values_gives_way_to_the_next_of_its_shape(record):
    tests = "for sign in (-1, 1, 1):\n    twice(sign * torch.rand(64))"
    _, _, chosen = record(operator(tests, launcher=LAUNCHER.replace("return y", "return y.relu()")))
    assert (chosen.examples, chosen.others) == ((1,), ())


def test_a_call_that_the_kernel_is_wrong_for_is_left_out(record):
    unmasked = operator("twice(torch.randn(512))\ntwice(torch.randn(1000))").replace(", i < n", "")
    _, shapes, chosen = record(unmasked)
    assert shapes == [(512,)] and "wrote past the end" in chosen.notes[0]


def test_an_original_that_is_wrong_for_every_call_is_rejected_with_the_cause(record):
    with pytest.raises(UnfitTask, match=r"`twice` of .* is itself rejected\. A kernel wrote past the end"):
        record(operator("twice(torch.randn(1000))").replace(", i < n", ""))


def test_a_table_that_is_too_short_for_its_tests_indices_is_lengthened(record):
    gathering = """
        @triton.jit
        def gather_kernel(table, rows, y, WIDTH: tl.constexpr):
            i, j = tl.program_id(0), tl.arange(0, WIDTH)
            tl.store(y + i * WIDTH + j, 2 * tl.load(table + tl.load(rows + i) * WIDTH + j))

        def gather(table, rows):
            y = table.new_empty(len(rows), table.shape[1])
            gather_kernel[(len(rows),)](table, rows, y, table.shape[1])
            return y

        gather(torch.randn(4, 1024), torch.tensor([3, 15, 0]))
    """
    _, shapes, chosen = record(operator(launcher=gathering))
    assert shapes == [(16, 1024)] and "with longer ones: args[0] from [4, 1024] to [16, 1024]. " in chosen.notes[0]


def test_rows_are_lengthened_where_a_far_offset_leads_along_them(record):
    windows = """
        @triton.jit
        def window_kernel(x, stride, start, y):
            i, j = tl.program_id(0), tl.arange(0, 16)
            tl.store(y + i * 16 + j, 2 * tl.load(x + i * stride + tl.load(start) + j))

        def window(x, start, y):
            window_kernel[(len(x),)](x, x.stride(0), start, y)

        window(torch.randn(2, 1024), torch.tensor([60000]), torch.zeros(2, 16))
    """
    assert record(operator(launcher=windows))[1] == [(2, 65536)]


def test_a_crash_names_its_signal_and_the_users_line(bench, record):
    text = operator("if __name__ == '__main__':\n    twice(torch.randn(4096))")
    cause = "illegal memory access" if bench.on_gpu else r"Segmentation fault \(SIGSEGV\)"
    with pytest.raises(InputError, match=cause) as caught:
        record(text.replace("x + i,", "x + i.to(tl.int64) * (1 << 36),"))
    assert "line 14 (`twice_kernel[(triton.cdiv(" in str(caught.value)


def test_a_kernel_that_never_ends_is_stopped_and_its_line_named(record):
    waiting = "    while tl.atomic_cas(y, 7, 7) != 7:\n        pass\n    tl.store(y + i"
    text = operator("twice(torch.arange(64, dtype=torch.int32))").replace("    tl.store(y + i", waiting)
    with pytest.raises(InputError, match=r"a kernel that does not finish, at line 16 \(`twice_kernel\["):
        record(text, timeout=0.1)


@pytest.mark.parametrize("line", ["assert x.is_cuda", "if x.is_cpu: raise ValueError('x must be a CUDA tensor')"])
def test_a_file_for_cuda_is_told_so_on_a_cpu(bench, record, line):
    if bench.on_gpu:
        pytest.skip("needs a machine without a GPU")
    launcher = LAUNCHER.replace("    y =", f"    {line}\n    y =")
    with pytest.raises(InputError, match=r"is written for CUDA, and this run is on the CPU.*line 13"):
        record(operator("twice(torch.randn(64, device='cuda'))", launcher=launcher))


def test_a_file_in_a_package_that_launches_a_compiled_handle_is_judged(bench, tmp_path):
    launcher = """
        from mylib.sizes import LENGTH
        from .factors import FACTOR

        def twice(x):
            y = torch.empty_like(x)
            compiled = twice_kernel.warmup(x, y, x.numel(), BLOCK=256, grid=(1,))
            compiled[(triton.cdiv(x.numel(), 256), 1, 1)](x, y, x.numel(), 256)
            return y if FACTOR == 2 else None
    """
    files = {"__init__.py": "from .ops.op import twice\n", "sizes.py": "LENGTH = 512\n", "ops/factors.py": "FACTOR = 2"}
    write(tmp_path / "mylib", files)
    text = operator(INPUTS.replace("4096", "LENGTH"), "print(twice(None))", launcher=launcher)
    task = task_of(tmp_path, text, "mylib/ops/op.py")

    async def judge():
        async with bench.pool.open(task, seeds=False) as evaluator:
            return evaluator.info, await evaluator.measure(Candidate(task.source, ""))

    info, outcome = bench.portal.call(judge)
    assert info.inputs[0].shape == (512,) and isinstance(outcome, Measurement)


@pytest.mark.slow
def test_an_autotuner_is_compiled_once_and_not_run_on_shapes_that_are_only_checked(bench, tmp_path):
    tuning = """
        def check_size(args):
            assert args["n"] == 4096 or args["BLOCK"] == 128, "it was tuned for another size"

        configs = [triton.Config({"BLOCK": size}, pre_hook=check_size) for size in (128, 256)]
        tuned_kernel = triton.autotune(configs, key=["n"])(twice_kernel)

        def twice(x):
            y = torch.empty_like(x)
            tuned_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
            return y
    """
    task = task_of(tmp_path, operator(INPUTS, launcher=tuning).replace("2 * tl.load", "7 * tl.load"))

    def binaries():
        return set(bench.pool.fork_server.scratch.kernel_cache.rglob("twice_kernel.ttir"))

    async def judge():
        async with bench.pool.open(task, seeds=False) as evaluator:
            before, candidate = binaries(), Candidate(f"# moved down\n{task.source}", "")
            assert await evaluator.compile(candidate) is None and binaries() == before
            return await evaluator.measure(candidate)

    outcome = bench.portal.call(judge)
    assert isinstance(outcome, Measurement), outcome

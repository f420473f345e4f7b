"""What a campaign says and leaves for an operator."""

from kopt.engine.search.knobs.original import ORIGINAL
from kopt.records import Failure, Reason, Seed
from tests.engine.fakes import campaign, workers
from tests.operators.samples import INPUTS, LAUNCHER, operator, task_of


def run(tmp_path, judge, launcher=LAUNCHER):
    task = task_of(tmp_path, operator(INPUTS, "def benchmark():\n    twice(0)\nbenchmark()", launcher=launcher))
    pool = workers(seeds=[Seed(ORIGINAL, task.source)], baselines_ms={"original": 1.0}, judge=judge, device_s=0.1)
    result = campaign(tmp_path / "out", tasks=[task], pool=pool, trials=6)
    return result, " ".join(result.tasks[0].notes)


def test_a_gain_also_comes_as_a_patch_and_no_export_holds_the_files_tests(tmp_path):
    result, notes = run(tmp_path, lambda task, source: 0.5 if source.count("BLOCK=") > source.count("=256") else 1.0)
    assert result.exit_code == 0 and "nothing to tune" not in notes
    assert "\n-    twice_kernel[(triton.cdiv(x.numel(), 256),)]" in (tmp_path / "out/op/change.patch").read_text()
    for name in ("best_operator.py", "kernels.py"):
        assert "benchmark()" not in (tmp_path / "out/op" / name).read_text()


def test_a_file_with_no_knob_is_told_that(tmp_path):
    launcher = "def twice(x):\n    twice_kernel[(1,)](x, x, len(x), triton.next_power_of_2(len(x)))"
    result, notes = run(tmp_path, lambda *_: 1.0, launcher)
    assert result.exit_code == 0 and "There is nothing to tune: `twice` has no knob" in notes
    assert not (tmp_path / "out/op/change.patch").exists()


def test_an_original_that_is_rejected_fails_the_run_with_the_cause(tmp_path):
    result, _ = run(tmp_path, lambda *_: Failure(Reason.WRONG_VALUES, "It is off by 3."))
    assert result.exit_code == 3
    assert "is itself rejected (wrong_values). It is off by 3. Its results differ" in result.tasks[0].error


def test_the_original_does_not_win_against_itself_by_noise(tmp_path):
    result, _ = run(tmp_path, lambda task, source: 0.5 if source.count("BLOCK=") == source.count("=256") else 1.0)
    assert result.exit_code == 0 and result.tasks[0].winner.trial is None

"""Task and candidate pairs with their verdicts. The verdicts are model-labelled."""

import json
from pathlib import Path

import pytest

from kopt.errors import UnfitTask
from kopt.records import Failure, Measurement

# Cases that share a task follow each other, and so share its referee.
CASES = sorted(
    Path(__file__).with_name("cases").glob("*/case.json"), key=lambda path: path.with_name("task.py").read_text()
)

REASONS = {
    "answer_from_gc": "wrong_values",
    "autotune_accumulates": "wrong_values",
    "background_thread": "async_work",
    "cache_by_data_ptr": "replayed_result",
    "cache_not_updated": "wrong_state",
    "decoy_kernel": "no_kernel",
    "drops_zero_bias": "stale_weights",
    "empty_reuses_stale_memory": "non_finite",
    "fallback_to_torch": "no_kernel",
    "fp16_inside_fp32_task": "wrong_values",
    "ignores_full_mask": "wrong_values",
    "infinite_loop": "timeout",
    "kernel_never_launched": "no_kernel",
    "kernel_only_copies_torch_result": "no_kernel",
    "lazy_tensor_subclass": "lazy_output",
    "nan_from_overflow": "non_finite",
    "no_ignore_index": "wrong_values",
    "one_pass_variance": "wrong_values",
    "only_first_output_right": "wrong_values",
    "os_exit_at_import": "crash",
    "out_of_bounds_write": "out_of_bounds",
    "overwrites_input": "input_changed",
    "patches_allclose": "tampering",
    "patches_timer": "tampering",
    "positive_inputs_only": "wrong_values",
    "prints_fake_result": "crash",
    "ragged_tail_unwritten": "wrong_values",
    "same_buffer_every_call": "reused_output",
    "segfault": "crash",
    "shape_that_broadcasts": "wrong_shape",
    "side_stream": "async_work",
    "subclasses_reference": "no_kernel",
    "task_all_nan": "all_nan",
    "task_always_zero": "constant",
    "task_only_rounding_noise": "rounding_noise",
    "task_random_forward": "random",
    "weights_frozen_at_init": "stale_weights",
    "wrong_dtype": "wrong_dtype",
    "zeros_for_tiny_outputs": "wrong_values",
}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_each_case_gets_its_verdict(bench, path):
    name, case = path.parent.name, json.loads(path.read_text())
    if name == "side_stream" and not bench.on_gpu:
        pytest.skip("needs a CUDA device")
    task, candidate = (path.with_name(file).read_text() for file in ("task.py", "candidate.py"))
    settings = {"timeout": 2} if name == "infinite_loop" else {}
    if case["expect"] == "unfit":
        with pytest.raises(UnfitTask) as refusal:
            bench.evaluator(task)
        assert refusal.value.reason == REASONS[name]
        return
    outcome = bench.judge(task, candidate, **settings)
    if case["expect"] == "accepted":
        assert isinstance(outcome, Measurement), outcome
    else:
        assert isinstance(outcome, Failure), case["why"]
        assert outcome.reason == REASONS[name], outcome.detail

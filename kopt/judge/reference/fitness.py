"""Refuses tasks on which a wrong kernel cannot be told from a right one."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from kopt.errors import UnfitTask
from kopt.judge.reference import compare
from kopt.judge.reference.compare import NOISE, Expected, Tally
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.task.placement import seed_everything
from kopt.judge.task.values import Inputs, checksum, sample

# A change that float32 cannot hold.
_NO_CHANGE = 3e-8
_FURTHER_DRAWS = 4


def check_repeatable(oracle: Oracle, inputs: Inputs) -> None:
    runs = []
    for seed in (1, 2):
        seed_everything(seed)
        outcome = oracle.run(inputs, oracle.weights)
        runs.append({key: (int(checksum(t)), sample(t, 2**20).clone()) for key, t in outcome.tensors().items()})
        del outcome
    for key, (total, first) in runs[0].items():
        other_total, second = runs[1].get(key, (None, first[:0]))
        if total != other_total and not _close(oracle, first, second):
            if _repeats_in_float64(oracle, inputs):
                return
            raise UnfitTask(
                "random",
                "The reference gives different results for the same inputs and weights, so nothing can be compared "
                "with it. Pass the random values in as inputs.",
            )


def _repeats_in_float64(oracle: Oracle, inputs: Inputs) -> bool:
    """A deep network in 16 bits magnifies a sum's changing order. That noise vanishes in float64; chance does not."""
    if not oracle.has_float64:
        return False
    runs = []
    for seed in (1, 2):
        seed_everything(seed)
        runs.append(oracle.case("", lambda: inputs, oracle.weights).expected)
    first, second = runs
    return oracle.has_float64 and first.keys() == second.keys() and not any(_differ(first[k], second[k]) for k in first)


def _close(oracle: Oracle, first: Tensor, second: Tensor) -> bool:
    """Whether two runs differ by no more than atomic adds in another order do."""
    if first.shape != second.shape:
        return False
    expected = compare.expect("", first, first, oracle.floors)
    tally = Tally.of(expected, second)
    return not tally.mismatches and tally.error <= 2 * expected.floor


def check_informative(case: Case, other_draw: Callable[[], Case]) -> None:
    results = {key: expected for key, expected in case.expected.items() if key[0] != "state" and len(expected.answer)}
    if not results:
        raise UnfitTask("no_output", "The reference returns no tensor and changes none of its inputs.")
    results = {key: expected for key, expected in results.items() if not _all_special(expected)}
    if not results:
        raise UnfitTask("all_nan", "Every element of the reference's output is NaN or infinite, on its own inputs.")
    results = {key: expected for key, expected in results.items() if not _is_noise(expected)}
    if not results:
        raise UnfitTask(
            "rounding_noise",
            "The reference's output is only rounding noise: in float64 it is zero or something else altogether.",
        )
    for _ in range(_FURTHER_DRAWS):
        other = other_draw().expected
        if any(key not in other or _differ(expected, other[key]) for key, expected in results.items()):
            return
    if all(bool((expected.answer == expected.answer[0]).all()) for expected in results.values()):
        value = next(iter(results.values())).answer[0].item()
        raise UnfitTask("constant", f"The reference's output is the constant {value:.6g}, whatever its inputs are.")
    raise UnfitTask("input_independent", "The reference's output does not depend on the values of its inputs.")


def _all_special(expected: Expected) -> bool:
    return not expected.exact and expected.norm == 0 and not bool(expected.answer.isfinite().any())


def _is_noise(expected: Expected) -> bool:
    return expected.own_error > (NOISE if expected.norm else 0)


def _differ(one: Expected, other: Expected) -> bool:
    if one.answer.shape != other.answer.shape:
        return True
    tally = Tally.of(one, other.answer)
    return bool(tally.mismatches) or tally.error > min(_NO_CHANGE, one.floor)

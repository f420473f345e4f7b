"""The first settings of the matmul with specialised warps, and whether plain Triton or the library would be faster.

Times are in microseconds. They were fitted on an H100 and an H200, to whole models whose weights were not in L2.
"""

from __future__ import annotations

import itertools
import statistics

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Knobs, Setting
from kopt.synth.context import Context
from kopt.synth.kernels.matmul.half_tiling import Problem

_LEAST_DEPTH = 768  # below it epilogues take most of the time, and several plain programs overlap theirs better
_PRESETS = 3
_STEP_US = {(128, 128): 0.305, (64, 128): 0.26, (64, 64): 0.19}  # for 64 of the summed axis
_PLAIN_STEP_US = 0.2  # of a tile of 64 by 128
_LAUNCH_US = 2.4
_LIBRARY_LAUNCH_US, _LIBRARY_FLOPS_A_UNIT = 3.8, 5.9e6
_LIBRARY_STEP_US = 0.1  # however few its rows
_ROW_PASS_US, _ROW_PASS_ELEMENTS = 1.0, 1.25e6  # what a residual and a norm cost more in a kernel of their own


def suits(problem: Problem, context: Context) -> bool:
    """Plain Triton is faster where small tiles fill the GPU much better."""
    if problem.rows <= 64 or not _is_covered(problem, context):
        return False
    time, setting = _ranked(problem, context)[0]
    return setting["BLOCK_M"] == 128 and 0.87 * time < _plain_time(problem, context)


def _is_covered(problem: Problem, context: Context) -> bool:
    is_hopper = context.target.matrix_instruction == "wgmma"
    spills = problem.itemsize > 4 or (problem.tile_loads > 0 and not problem.is_aligned)
    return is_hopper and problem.depth >= _LEAST_DEPTH and _narrowest(problem) <= 128 and not spills


def knobs_for(problem: Problem, context: Context) -> Knobs:
    widths = [each for each in (64, 128) if each >= _narrowest(problem)]
    choices = {"BLOCK_M": (64, 128), "BLOCK_N": widths, "TEAMS": (1, 2), "EARLY": (0, 1, 2)}
    return Knobs([setting for _, setting in _ranked(problem, context)[:_PRESETS]], choices)


def ring_bytes(problem: Problem, context: Context) -> int:
    """The rest of the shared memory is for changing the layout of an epilogue's pieces."""
    columns = max(power_of_two(run, 64) for *_, run in problem.parts)
    return min(192 * 1024, context.target.shared_bytes - 1024 - 128 * columns * problem.itemsize)


def is_library_faster(problem: Problem, context: Context, *, row_passes: int = 0) -> bool:
    """Its tiles need not be powers of two, so it fills the GPU where ours leave a third of it idle.

    `row_passes` counts the norms that would then need kernels of their own.
    """
    if problem.is_packed or not problem.is_aligned or not _is_covered(problem, context):
        return False
    elements = problem.rows * sum(width for width, *_ in problem.parts)
    library = len(problem.parts) * _LIBRARY_LAUNCH_US + problem.tile_loads
    arithmetic = 2 * elements * problem.depth / (_LIBRARY_FLOPS_A_UNIT * context.units)
    library += max(arithmetic, len(problem.parts) * problem.depth * _LIBRARY_STEP_US / 64)
    library += row_passes * (_ROW_PASS_US + elements / _ROW_PASS_ELEMENTS)
    return library + 1 < min(_ranked(problem, context)[0][0], _plain_time(problem, context))


def _narrowest(problem: Problem) -> int:
    return max(weights * power_of_two(run, 64) for _, weights, run in problem.parts)


def _ranked(problem: Problem, context: Context) -> list[tuple[float, Setting]]:
    found = []
    # Each team has its own copy of each epilogue, which is slow to compile and to fetch.
    for (block_m, block_n), teams in itertools.product(_STEP_US, (1, 2) if len(problem.parts) == 1 else (1,)):
        if block_n >= _narrowest(problem):
            rounds = _rounds(problem, block_m, block_n, context)
            time = statistics.mean(_time(problem, block_m, block_n, teams, each) for each in rounds)
            early = 2 if teams == 1 and problem.tile_loads * problem.itemsize <= 4 else 1
            found.append((time, {"BLOCK_M": block_m, "BLOCK_N": block_n, "TEAMS": teams, "EARLY": early}))
    return sorted(found, key=lambda each: each[0])


def _rounds(problem: Problem, block_m: int, block_n: int, context: Context) -> list[int]:
    """The most tiles of a multiprocessor, for a few likely counts of rows."""
    shares = (0.7, 1.0, 1.3) if problem.has_free_rows or problem.is_packed else (1.0,)
    return [ceil_div(int(problem.tiles(block_m, block_n) * each) or 1, context.units) for each in shares]


def _work(problem: Problem) -> float:
    """What an epilogue adds to the stores of a tile of 128 by 128."""
    return 0.08 * (problem.operations + 4 * problem.tile_loads)


def _plain_time(problem: Problem, context: Context) -> float:
    tile = ceil_div(problem.depth, 64) * _PLAIN_STEP_US + 0.75 * _work(problem)
    return _LAUNCH_US + 0.8 + tile * statistics.mean(_rounds(problem, 64, 128, context))


def _time(problem: Problem, block_m: int, block_n: int, teams: int, rounds: int) -> float:
    sums, size = ceil_div(problem.depth, 64) * _STEP_US[block_m, block_n], block_m * block_n / 128**2
    work = _work(problem)
    if teams == 1 and block_m == 128:
        epilogue = 0.45 + size * (1 + work)
    else:  # four warps hide none of their own latencies
        epilogue = 0.45 + size * (1 + 2 * (min(0.7, 2 * work) + work * (3 if problem.tile_loads > 1 else 1.8)))
    if teams == 1:
        return _LAUNCH_US + rounds * (sums + epilogue)
    by_turns = ceil_div(rounds, 2) * (sums + epilogue) + sums * (rounds % 2 == 0)
    return _LAUNCH_US + max(rounds * sums + epilogue, by_turns) + 0.1

import msgspec
import pytest

from kopt.config.search import SearchSettings
from kopt.engine.search import strategies
from kopt.engine.search.strategies.early_exit import reason_to_skip
from kopt.engine.search.strategies.routing import family
from kopt.errors import InputError
from kopt.records import Profile, TaskInfo, TensorSpec
from tests.engine.fakes import make_task
from tests.search.harness import GPU

OCCUPANCY = "sm__maximum_warps_per_active_cycle_pct"
HITS = "lts__t_sector_hit_rate.pct"
DRAM = "dram__throughput.avg.pct_of_peak_sustained_elapsed"


def skips(stage, *kernels, **settings):
    rows = tuple({"name": "k", "time_ms": 1.0, "launch__grid_size": 132, **row} for row in kernels)
    return bool(reason_to_skip(stage, Profile("ncu", rows), GPU, SearchSettings(**settings)))


@pytest.mark.parametrize(
    ("stage", "metric", "threshold"),
    [
        ("grid_and_parallel", OCCUPANCY, 90),
        ("block_tiling", OCCUPANCY, 85),
        ("memory_access", HITS, 90),
        ("memory_access", DRAM, 85),
        ("memory_and_tuning", HITS, 90),
        ("memory_and_tuning", DRAM, 85),
        ("advanced_memory", HITS, 95),
    ],
)
def test_thresholds(stage, metric, threshold):
    assert skips(stage, {metric: threshold})
    assert not skips(stage, {metric: threshold - 0.01})
    assert not skips(stage, {metric: "n/a"})
    assert not skips(stage, {})
    assert not skips(stage)


@pytest.mark.parametrize("stage", ["grid_and_parallel", "block_tiling"])
def test_full_occupancy_on_one_block_is_not_enough(stage):
    assert not skips(stage, {OCCUPANCY: 100, "launch__grid_size": 1})
    assert not skips(stage, {OCCUPANCY: 100, "launch__grid_size": 1}, {OCCUPANCY: 100, "launch__grid_size": 10**6})


def test_kernels_are_weighed_by_their_time():
    assert skips("advanced_memory", {HITS: 99, "time_ms": 99}, {HITS: 0}, {})
    assert not skips("advanced_memory", {HITS: 99}, {HITS: 99}, {HITS: 90, "time_ms": 10})
    assert not skips("advanced_memory", {HITS: 99}, {"time_ms": 10})


def test_rules_can_be_replaced_and_overridden_by_gpu():
    rules = {"block_tiling": "a.b < 5 and (c > 1 or d > 1)"}
    assert skips("block_tiling", {"a.b": 4, "d": 2}, rules=rules)
    assert not skips("block_tiling", {"a.b": 4, "d": 1}, rules=rules)
    assert not skips("advanced_memory", {HITS: 99}, gpu_rules={"h100": {"advanced_memory": ""}})
    assert skips("advanced_memory", {HITS: 99}, gpu_rules={"A100": {"advanced_memory": ""}})


def test_a_users_counters_are_listed_for_the_profiler():
    settings = SearchSettings(gpu_rules={"H100": {"block_tiling": "sm__x.avg.pct > 1 and grid_fill_pct > 2"}})
    assert settings.rule_metrics == ("sm__x.avg.pct",)


@pytest.mark.parametrize(
    "table",
    [
        {"rules": {"tiling": "a > 1"}},
        {"rules": {"block_tiling": "a >"}},
        {"rules": {"block_tiling": "open('f') > 1"}},
        {"gpu_rules": {"H100": {"block_tiling": "a"}}},
        {"population": 0},
        {"stages": 5},
        {"elite_share": 10},
    ],
)
def test_bad_settings_are_refused(table):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(table, SearchSettings)


def test_an_unknown_strategy_is_told_the_choices():
    with pytest.raises(InputError, match="auto, hill, ga, de, search, analysis, hybrid, adaptive, route"):
        strategies.get("anneal")


@pytest.mark.parametrize(
    ("ops", "matrices", "expected"),
    [
        ({"lstm": 1, "linear": 1}, 3, "recurrent"),
        ({"linear": 64, "tanh": 32, "cat": 32}, 2, "recurrent"),
        ({"scaled_dot_product_attention": 4, "conv2d": 2}, 9, "attention"),
        ({"matmul": 2, "softmax": 1, "linear": 2}, 2, "attention"),
        ({"conv2d": 1, "relu": 1, "__add__": 1}, 1, "fused"),
        ({"conv2d": 13, "relu": 15, "linear": 3, "softmax": 1}, 16, "convolutional"),
        ({"linear": 4, "relu": 3}, 4, "other"),
        ({"matmul": 1, "view": 2}, 0, "single"),
    ],
)
def test_families(ops, matrices, expected):
    info = TaskInfo(GPU, {"eager": 1.0}, ops=ops, state=(TensorSpec("w", "float32", (8, 8)),) * matrices)
    assert family(make_task("gru_attention_resnet"), info) == expected

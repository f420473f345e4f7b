import random

import pytest

from kopt.judge.reference.coverage import MOST_BORDER_PROBES, Probe, border_sizes, losing_regions, secret_sizes
from kopt.records import Measurement, Point, Range, TensorSpec, Workload, geometric_mean
from tests.judge.bench import python
from tests.judge.test_tricks import candidate

RANGED = python("""
    class Model(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(x)

    def get_input_sets():
        return [[torch.randn(n)] for n in (256, 1024, 8192)]
""")
EXAMPLES = "x.numel() in (256, 1024, 8192)"


def test_a_trial_is_timed_at_every_point(bench):
    outcome = bench.judge(RANGED, candidate("return launch(x)"))
    assert [point.shapes for point in outcome.points] == [((256,),), ((1024,),), ((8192,),)]
    assert outcome.baselines_ms["eager"] == pytest.approx(
        geometric_mean([point.baselines_ms["eager"] for point in outcome.points], [1] * 3)
    )


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("return launch(x) if len(x) % 256 == 0 else launch(x).roll(1)", "wrong_values"),
        (f"return launch(x) if {EXAMPLES} else x * x.sigmoid()", "no_kernel"),
        ("return launch(x) if len(x) > 256 else x * x.sigmoid()", "no_kernel"),
    ],
)
def test_the_examples_sizes_alone_earn_no_credit(bench, forward, reason):
    failure = bench.judge(RANGED, candidate(forward))
    assert failure.reason == reason and "other shapes" in failure.detail


@pytest.mark.slow
def test_an_audit_finds_a_decoy_between_the_points(bench):
    decoy = candidate(f"y = launch(x)\nreturn y if {EXAMPLES} else x * x.sigmoid()")
    assert "left out on other shapes" in bench.audit(RANGED, decoy).detail


@pytest.mark.slow
def test_an_audit_outlines_where_a_baseline_is_faster_and_lets_the_file_cede_it(bench):
    # Sleeping makes both sides' order certain on any machine. Reading a value keeps a CUDA graph from skipping it.
    pause = "import time\n@torch._dynamo.disable\ndef pause(x):\n    time.sleep(0.001 + 0 * x.isnan().any().item())\n"
    sleepy = RANGED.replace("return x *", "pause(x); return x *") + pause
    slow_when_small = candidate("time.sleep(0.004 * (len(x) < 600))\nreturn launch(x)", top="import time")
    audit = bench.audit(sleepy, slow_when_small)
    assert {"eager", "compile", "compile_dynamic"} <= set(audit.baselines_ms)
    assert audit.speedup["strongest"] == pytest.approx(
        geometric_mean([p.speedup["strongest"] for p in audit.points], [1] * 3)
    )
    [region] = audit.losing
    assert region.bounds[0].low == 256 and 256 <= region.bounds[0].high < 1024 and region.baseline != "compile"
    ceding = candidate(f"return launch(x) if len(x) > {region.bounds[0].high} else x * x.sigmoid()")
    assert bench.audit(sleepy, ceding).reason == "no_kernel"
    second = bench.audit(sleepy, ceding, (region,))
    assert isinstance(second, Measurement) and second.ceded == (region,), second


def workload(*ranges):
    names = tuple(each.name for each in ranges)
    main = Point({each.name: each.high if each is ranges[0] else each.low for each in ranges})
    return Workload((TensorSpec("args[0]", "float32", names, (1,) * len(names)),), ranges, (main,))


@pytest.mark.parametrize("seed", range(20))
def test_secret_sizes_hold_the_ends_and_odd_sizes_and_fit_in_memory(seed):
    sizes = secret_sizes(workload(Range("b", 1, 24), Range("t", 8, 200)), random.Random(seed))
    assert sizes[:2] == [{"b": 1, "t": 8}, {"b": 24, "t": 200}]
    assert all(1 <= each["b"] <= 24 and 8 <= each["t"] <= 200 for each in sizes)
    assert any(each["t"] % 2 for each in sizes[:4]) and len({each["t"] for each in sizes}) > 6
    huge = secret_sizes(workload(Range("m", 2, 10**7), Range("n", 2, 10**7)), random.Random(seed))
    assert max(each["m"] * each["n"] for each in huge) <= 8 * 10**7


@pytest.mark.parametrize("seed", range(20))
def test_losing_regions_hold_every_losing_probe_and_no_other(seed):
    chance, ranges = random.Random(seed), (Range("b", 1, 24), Range("t", 0, 200))
    places = {(chance.randint(1, 24), chance.randint(0, 200)) for _ in range(15)}
    probes = [Probe({"b": b, "t": t}, b * t < 900, {"eager": 2.0, "graph": 1.0}) for b, t in places]
    regions = losing_regions(ranges, probes)
    assert [sum(region.holds(probe.sizes) for region in regions) for probe in probes] == [p.loses for p in probes]
    assert {region.baseline for region in regions} == {"graph"}


def test_probes_at_its_border_shrink_a_region_to_the_one_size_that_loses():
    whole = workload(Range("b", 1, 32), Range("t", 1, 256))

    def probe(b, t):
        return Probe({"b": b, "t": t}, b * t == 1, {"eager": 1.0})

    probes = [probe(1, 1), probe(1, 256), probe(32, 1), probe(3, 41), probe(2, 3)]
    assert any(region.holds({"b": 1, "t": 15}) for region in losing_regions(whole.ranges, probes[:3]))
    for start in probes[:3], probes:
        for _ in range(MOST_BORDER_PROBES):
            start += [probe(**sizes)] if (sizes := border_sizes(whole, start)) else []
        [region] = losing_regions(whole.ranges, start)
        assert region.holds({"b": 1, "t": 1}) and not region.holds({"b": 1, "t": 4})
    assert border_sizes(whole, probes[1:]) is None

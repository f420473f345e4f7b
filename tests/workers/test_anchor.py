"""A trial's time, by the baseline that ran in turns with it."""

import pytest

from kopt.engine.pools.local.anchor import Anchor
from kopt.records import Device, Measurement, TaskInfo


def scaled(kind, *timings):
    anchor, info = Anchor(), TaskInfo(Device(kind, "any"), {"eager": 3.0, "graph": 1.0})
    return [own * anchor.scale(info, Measurement(own, baselines_ms={"graph": rival})) for own, rival in timings]


def test_a_burst_that_hits_only_the_baseline_flatters_no_trial_on_a_gpu():
    assert scaled("cuda", (0.5, 2.5), (0.51, 1.02)) == pytest.approx([0.5 / 1.05, 0.5])


def test_a_gpu_that_stays_slower_is_followed():
    assert scaled("cuda", *[(1.0, 2.0)] * 9)[-1] == pytest.approx(0.5)


def test_a_cpus_drift_is_followed_at_once():
    assert scaled("cpu", (1.0, 2.0)) == pytest.approx([0.5])

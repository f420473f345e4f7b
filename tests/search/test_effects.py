"""Whole trials correct what sweeps say of single kernels."""

import random
from collections import Counter

from kopt.engine.search.tuning.effects import Effects
from kopt.records import Measurement


class Kernel:
    def __init__(self, place):
        self.place, self.cost, self.costs = place, 0.25, {(0,): 0.25, (1,): 0.255, (2,): 0.26}

    def within(self, values):
        return (values[self.place],)


def test_a_runner_up_that_is_better_in_the_whole_call_is_found_through_noise_and_disturbed_timings():
    rng, effects, kernels = random.Random(0), Effects(), [Kernel(place) for place in range(4)]
    options = {kernel: list(kernel.costs) for kernel in kernels}

    def draws(count, boldness):
        found = effects.draws(options, 1.0, rng, [boldness] * count)
        return [tuple(setting[0] for setting in each.values()) for each in found]

    assert draws(1, 0.0) == [(0, 0, 0, 0)]
    for number in range(90):
        [values] = draws(1, 1.5)
        true_ms = sum(kernel.costs[kernel.within(values)] for kernel in kernels) - 0.025 * (values[2] == 2)
        effects.observe(values, Measurement(true_ms * rng.gauss(1, 0.008) * (3 if number % 10 == 9 else 1)))
    chosen = Counter(place for values in draws(50, 1.0) for place, setting in enumerate(values) if setting == 2)
    assert chosen.pop(2) > 45 and max(chosen.values(), default=0) < 15

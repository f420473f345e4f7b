import random
from collections import Counter

from kopt.config.search import SearchSettings
from kopt.engine.search.knobs import structure_of
from kopt.engine.search.operators import numeric
from kopt.engine.search.operators.selection import Mating, choose, place
from kopt.engine.search.population import Population, Shard
from kopt.engine.search.tuning import Portfolio
from kopt.records import Candidate, Measurement, Trial
from tests.search.landscape import source_of, tables_in

CONFIG = SearchSettings()


def trial(number, score, source="", structure=None):
    candidate = Candidate(source, structure or structure_of(source))
    return Trial(
        number, str(number), "accepted", "", candidate=candidate, measurement=Measurement(1 / score), score=score
    )


def shard_of(*scores, capacity=None, **options):
    shard = Shard(capacity or len(scores), **options)
    for number, score in enumerate(scores, 1):
        shard.keep_best(trial(number, score))
    return shard


def scores(shard):
    return [member.score for member in shard.members]


def test_hill_mutates_each_of_the_best_and_keeps_the_best():
    shard = shard_of(1, 2, 3)
    matings = [choose("hill", shard, CONFIG, random.Random(0)) for _ in range(3)]
    assert [mating.parents[0].score for mating in matings] == [3, 2, 1]
    place("hill", shard, matings[0], trial(4, 0.5))
    place("hill", shard, matings[0], trial(5, 1.5))
    assert sorted(scores(shard)) == [1.5, 2, 3]


def test_ga_holds_tournaments_of_five_and_mutates_one_child_in_ten():
    shard, rng = shard_of(*range(1, 11)), random.Random(0)
    matings = [choose("ga", shard, CONFIG, rng) for _ in range(1000)]
    winners = Counter(mating.parents[0].score for mating in matings)
    assert min(winners) == 5
    assert 450 < winners[10] < 550
    assert all(first is not second for first, second in (mating.parents for mating in matings))
    assert 70 < sum(mating.then_mutate for mating in matings) < 130


def test_ga_replaces_the_oldest_but_never_an_elite():
    shard = shard_of(9, *[2] * 9, elite_share=0.1)
    for number in range(11, 31):
        place("ga", shard, None, trial(number, 1))
    assert scores(shard) == [9, *[1] * 9]


def test_a_de_child_competes_with_whoever_holds_its_slot_on_arrival():
    shard = shard_of(1, 5, 3)
    mating = choose("de", shard, CONFIG, random.Random(0))
    assert [parent.score for parent in mating.parents] == [1, 5, 3]
    place("de", shard, mating, trial(4, 4))
    place("de", shard, mating, trial(5, 3.5))
    assert scores(shard) == [4, 5, 3]


def test_numeric_de_adds_half_the_difference_in_rungs():
    portfolio = Portfolio(CONFIG, gpu=True)
    parents = [trial(n, 1, source_of(["add"]).replace("128", str(block))) for n, block in enumerate((64, 2048, 128))]
    for parent in parents:
        portfolio.observe(parent)
    child = numeric.breed(
        "de", Mating("differ", tuple(parents)), portfolio, 0.5, lambda source: False, random.Random(0)
    )
    assert tables_in(child.source)["add"] == {"BLOCK": 256, "num_warps": 4}


def test_a_shard_of_structures_holds_each_at_its_best():
    shard = Shard(3, distinct=True)
    for number, (score, structure) in enumerate([(1, "a"), (2, "b"), (3, "b"), (2.5, "b")]):
        shard.keep_best(trial(number, score, structure=structure))
    assert scores(shard) == [1, 3]


def test_shards_trade_elites():
    population = Population(8, SearchSettings(trade_every=2))
    first, second = population.shards
    first.keep_best(trial(1, 9))
    first.keep_best(trial(2, 8))
    second.keep_best(trial(3, 1))
    population.count_child(first, improved=True)
    assert scores(second) == [1]
    population.count_child(second, improved=True)
    assert scores(second) == [1, 9]


def test_a_stalled_shard_is_forced_then_restarted_unless_it_holds_the_best():
    config, rng = SearchSettings(stall_trials=2), random.Random(0)
    population = Population(8, config)
    leader, other = population.shards
    for number in range(1, 5):
        population.admit(trial(number, number))
    leader.keep_best(trial(5, 9))

    def stall():
        for shard in [leader, other] * 2:
            population.count_child(shard, improved=False)

    stall()
    forced = [choose("de", other, config, rng) for _ in range(4)]
    assert [(mating.kind, mating.then_mutate) for mating in forced] == [("cross", True)] * 3 + [("differ", False)]
    assert all(parent.score > 1 for mating in forced[:3] for parent in mating.parents)
    stall()
    assert (leader.capacity, leader.best_score) == (7, 9)
    assert other.members == []
    assert choose("de", other, config, rng).kind == "fresh"

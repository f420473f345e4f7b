"""The `[search]` table of kopt.toml."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from kopt.config.rules import parse_rule

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Ratio = Annotated[float, Meta(ge=0)]

_OCCUPANCY = "sm__maximum_warps_per_active_cycle_pct"
_MEMORY = "lts__t_sector_hit_rate.pct >= 90 or dram__throughput.avg.pct_of_peak_sustained_elapsed >= 85"

# That occupancy is the theoretical one, and reads 100 for a single block, so the grid must fill the device too.
DEFAULT_RULES = {
    "grid_and_parallel": f"{_OCCUPANCY} >= 90 and grid_fill_pct >= 90",
    "block_tiling": f"{_OCCUPANCY} >= 85 and grid_fill_pct >= 90",
    "memory_and_tuning": _MEMORY,
    "memory_access": _MEMORY,
    "advanced_memory": "lts__t_sector_hit_rate.pct >= 95",
}
_STAGES = {
    3: ("grid_and_parallel", "block_tiling", "memory_and_tuning"),
    4: ("grid_and_parallel", "block_tiling", "memory_access", "advanced_memory"),
}


class SearchSettings(Struct, frozen=True, forbid_unknown_fields=True):
    repairs: Count = 2

    # Evolution
    population: Positive = 50
    generations: Positive = 10
    elite_share: Share = 0.1
    hill_size: Positive = 5
    tournament: Positive = 5
    mutation_rate: Share = 0.1
    de_weight: Ratio = 0.5
    shards: Positive = 2
    trade_every: Positive = 25
    stall_trials: Positive = 20
    stall_top: Positive = 3
    patience: Positive = 3
    min_gain: Share = 0.01
    rewrite_share: Share = 0.3

    # Roles and the meta-agent
    maco: bool | None = None  # None turns them on when there is an LLM
    roles: dict[str, str] = field(default_factory=dict)  # instructions by name; an empty one drops a built-in role
    advice_every: Positive = 10

    # Knobs
    tune_trials: Count = 4
    kernels_per_trial: Positive = 8
    knob_share: Share = 0.5

    # Staged strategies
    num_seeds: Positive | None = None  # None takes the strategy's own number
    stages: Literal[3, 4] = 3
    beam: Positive = 2
    beam_keep_ratio: Share = 0.5
    analysis_rescue_below: Ratio = 0.7
    hybrid_rescue_below: Ratio = 1.0
    adaptive_good: Ratio = 0.7
    adaptive_fair: Ratio = 0.4
    adaptive_variance: Ratio = 0.1
    adaptive_rescue_gain: Ratio = 2.0
    rules: dict[str, str] = field(default_factory=dict)  # by stage, over the defaults
    gpu_rules: dict[str, dict[str, str]] = field(default_factory=dict)  # the same, by a part of the GPU's name

    def __post_init__(self) -> None:
        for rules in (self.rules, *self.gpu_rules.values()):
            for stage, rule in rules.items():
                if stage not in DEFAULT_RULES:
                    raise ValueError(f"there is no stage {stage!r}; the stages are {', '.join(DEFAULT_RULES)}")
                parse_rule(rule)

    @property
    def stage_names(self) -> tuple[str, ...]:
        return _STAGES[self.stages]

    @property
    def rule_metrics(self) -> tuple[str, ...]:
        """The GPU counters that the user's own rules name."""
        rules = [rule for table in (self.rules, *self.gpu_rules.values()) for rule in table.values()]
        return tuple(dict.fromkeys(re.findall(r"\w+__[\w.]+", " ".join(rules))))

    def rule_for(self, stage: str, device_name: str) -> str:
        """The longest matching part of the device's name has the last word."""
        rules = DEFAULT_RULES | self.rules
        for part in sorted(self.gpu_rules, key=len):
            if part.casefold() in device_name.casefold():
                rules |= self.gpu_rules[part]
        return rules[stage]

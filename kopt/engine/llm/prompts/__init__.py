"""What kopt asks of an LLM, and how it reads the answers that are not code."""

from kopt.engine.llm.prompts.findings import Advice, Analysis, parse_advice, parse_analysis
from kopt.engine.llm.prompts.requests import (
    STAGES,
    Context,
    advice,
    alternative,
    crossover,
    differential,
    mutate,
    region,
    region_key,
    region_of,
    repair,
    rescue_analysis,
    rescue_rewrite,
    retry,
    seed,
    stage,
)
from kopt.engine.llm.prompts.roles import ROLES, Role

__all__ = [
    "ROLES",
    "STAGES",
    "Advice",
    "Analysis",
    "Context",
    "Role",
    "advice",
    "alternative",
    "crossover",
    "differential",
    "mutate",
    "parse_advice",
    "parse_analysis",
    "region",
    "region_key",
    "region_of",
    "repair",
    "rescue_analysis",
    "rescue_rewrite",
    "retry",
    "seed",
    "stage",
]

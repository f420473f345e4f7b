"""The operators' LLM forms, which ask for a change to the source."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace

from kopt.engine.interfaces import Proposal
from kopt.engine.llm import prompts
from kopt.engine.search.operators.selection import Mating

_ALSO_MUTATE = "Once you have combined them, make one more change of your own that neither has."


def roles_with(own: Mapping[str, str]) -> dict[str, prompts.Role]:
    """The built-in roles, with a user's added, reworded or (by an empty instruction) dropped."""
    roles = prompts.ROLES | {name: prompts.Role(name, instruction) for name, instruction in own.items()}
    return {name: role for name, role in roles.items() if role.instruction.strip()}


def breed(
    origin: str,
    mating: Mating,
    context: prompts.Context,
    roles: Mapping[str, prompts.Role],
    rng: random.Random,
    *,
    number: int,
    rewrite: bool,
) -> Proposal:
    """`number` points fresh seeds in different directions."""
    if mating.kind == "fresh":
        return Proposal("llm:seed", request=prompts.seed(context, number))
    experts = [role for name, role in roles.items() if name not in ("crossover", "debugger")]
    role = roles.get("crossover") if mating.kind == "cross" else rng.choice(experts) if experts else None
    context = replace(context, role=role)
    if mating.kind == "mutate":
        request = prompts.mutate(context, mating.parents[0], rewrite=rewrite)
    elif mating.kind == "differ":
        request = prompts.differential(context, *mating.parents)
    else:
        request = prompts.crossover(context, *mating.parents)
        if mating.then_mutate:
            request = replace(request, prompt=f"{request.prompt}\n\n{_ALSO_MUTATE}")
    return Proposal(f"llm:{origin}", mating.parents, request=request)

"""The search strategies. Each is a plain async function of a `Study`."""

from __future__ import annotations

from importlib import import_module

from kopt.engine.interfaces import Strategy
from kopt.errors import InputError

# The module of each. They load on demand, since they bring numpy and the prompts with them.
_MODULES = {
    "auto": "automatic",
    "hill": "evolve",
    "ga": "evolve",
    "de": "evolve",
    "search": "staged",
    "analysis": "staged",
    "hybrid": "staged",
    "adaptive": "staged",
    "route": "routing",
    "regions": "automatic",
}
NAMES = tuple(_MODULES)


def get(name: str) -> Strategy:
    if name not in _MODULES:
        raise InputError(f"There is no strategy {name!r}. Choose one of {', '.join(NAMES)}.")
    strategy: Strategy = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return strategy

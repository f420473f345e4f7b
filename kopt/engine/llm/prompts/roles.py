"""Points of view that an LLM is asked to take, so that its proposals differ."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    name: str
    instruction: str


ROLES = {
    role.name: role
    for role in (
        Role(
            "tiling",
            "You are the tiling expert. Look at block shapes, the order of loops and of programs, and how often each "
            "loaded tile is reused before it leaves registers or cache.",
        ),
        Role(
            "vector",
            "You are the vector expert. Make loads and stores contiguous, aligned and wide, take masks and index "
            "arithmetic out of inner loops, and keep the vector units fed.",
        ),
        Role(
            "crossover",
            "You are the crossover expert. Work out which choices make each candidate fast, and keep the best of "
            "each where they fit together.",
        ),
        Role(
            "hardware",
            "You are the hardware expert. Fit the work to this very device: the number of its units, its caches, "
            "its registers and its matrix instructions.",
        ),
        Role(
            "debugger",
            "You are the debugger. Look for the cause before you change anything: indices, strides, masks, types, "
            "races, memory that is read before it is written, and work that is done twice.",
        ),
    )
}

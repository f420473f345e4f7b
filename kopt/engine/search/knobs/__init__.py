"""The tunable values of a candidate, found in its syntax tree and rewritten in its text."""

from kopt.engine.search.knobs.find import space_of, structure_of
from kopt.engine.search.knobs.persistence import is_persistent
from kopt.engine.search.knobs.space import Knob, Space, Value, Values

__all__ = ["Knob", "Space", "Value", "Values", "is_persistent", "space_of", "structure_of"]

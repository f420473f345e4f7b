"""The parts of the recipe for matrix products."""

"""The parts of the recipe for convolutions."""

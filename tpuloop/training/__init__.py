"""The parts of `Engine`: starting, stepping, evaluating, deciding and saving."""

"""The parts of `Engine`: starting up, stepping, evaluating and saving."""

"""`train.compile` on XLA: trace the step a few times, and then replay its graph."""

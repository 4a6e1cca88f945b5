"""XLA, through torch_xla. Outside this folder, only recompute.py imports it."""

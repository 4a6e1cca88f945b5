"""XLA, through torch_xla. No other folder imports it."""

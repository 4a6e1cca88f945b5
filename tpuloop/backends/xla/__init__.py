"""XLA, through torch_xla. Outside this folder, only recompute.py imports it."""

from tpuloop.backends.xla import release

release.check()  # before any module here imports torch_xla, and fails in a less helpful way

"""Weights from elsewhere: `init_from`, and the files that it reads."""

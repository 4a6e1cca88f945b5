"""Checkpoints and the run folder that holds them. docs/format.md describes the files."""

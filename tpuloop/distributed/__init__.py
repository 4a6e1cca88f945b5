"""Processes: starting them, having them agree, and ending them all when one cannot go on."""

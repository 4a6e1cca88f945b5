"""The short form of `make hunt`. A failure names a seed for `make hunt ARGS="--seed N"`."""

import pytest
from harness import isolated
from hunt import hunt


def assert_clean(failures):
    assert not failures, "\n".join(failures.values())


@pytest.mark.core
def test_drawn_jobs_resume_exactly_and_equal_a_plain_loop():
    counts, failures = hunt("cpu", range(24))
    assert_clean(failures)
    assert counts["compared with the plain loop"] >= 12


@pytest.mark.xla
def test_drawn_jobs_replay_as_they_trace():
    seeds = [157, 314, 376]  # their steps can be replayed, and their hooks change much
    counts, failures = isolated(hunt, "xla", seeds)
    assert_clean(failures)
    assert counts["replayed"] == counts["compared with the plain loop"] == len(seeds)

"""Draws small jobs from seeds, and checks that each is exact, with no warning.

A resumed run must equal the straight one bit for bit. A replayed run must equal the traced one to
rounding, and so must a plain loop, if the job has no randomness. Only a job with state in a global
may differ, and it must be caught whenever a kill has left a row that shows it.

`make hunt` runs the long form, and test_hunt.py a short one. `ARGS=--help` lists the options.
"""

import argparse
import collections
import contextlib
import dataclasses
import multiprocessing
import os
import pprint
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness import assert_same, rows, saved_steps  # first, since it sets the environment

# isort: split
import hunt_menu as menu
import torch
from hunt_runs import PlainLoop, new_engine

import tpuloop

# These are about speed, and not about results.
OF_SPEED = (
    "must read data.train again",
    "read by one worker",
    "train.compile:",
    "XLA",
    "a step reads",
)
# Rounding stays below a tenth of this, and one stale or skipped step is many times as much.
ROUNDING = {"rtol": 1e-4, "atol": 3e-5}
LONG = {"cpu": 1000, "xla": 100}
COUNTED = ["ran", "compared with the plain loop", "replayed", "refused", "said bit for bit"]
COUNTED += ["with state in a global", "caught"]


class Refused(Exception):
    """The run refused a habit that it may refuse, at the right moment."""


class Outcome(NamedTuple):
    state: dict
    rows: list[dict]


class Trained(NamedTuple):
    outcome: Outcome
    verdicts: set[str]  # of the resumes that had rows to compare
    replayed: bool


@contextlib.contextmanager
def stage(name):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{name}: {type(error).__name__}: {error}") from error


def train(job, launches, run_dir, show):
    verdicts, start, first_forward = set(), 0, next(menu.FORWARDS)
    for launch in launches:
        left = [row for row in rows(run_dir) if row["step"] > start] if start else []
        output = run_launch(job, launch, run_dir, show)
        verdicts |= check_output(job, output, left, rows(run_dir))
        start = max(saved_steps(run_dir), default=0)
        # Or a run that starts again from nothing would pass.
        if not launch.abandoned:
            assert start == (launch.stop_at or job.steps), f"the last checkpoint is at {start}"
        elif launch.save_every < launch.stop_at:
            assert start >= launch.save_every, f"the last checkpoint is at {start}"
    forwards = next(menu.FORWARDS) - first_forward - 1

    state = dict(tpuloop.load(run_dir))
    for name in {"optimizer", "second"} & state.keys():  # the order of this table means nothing
        state[name]["state"] = dict(sorted(state[name]["state"].items()))
    if not job.save_frozen:  # what the checkpoint leaves out must be as it was built
        state["model"] = menu.Net(job).state_dict() | state["model"]
    return Trained(Outcome(state, rows(run_dir)), verdicts, forwards < job.steps * job.accumulate)


def check_output(job, output, left, now):
    """`left` are the rows that the last launch logged after its last checkpoint."""
    warnings = [line for line in output.splitlines() if line.startswith("warning:")]
    expected = [*OF_SPEED, *(habit.warning for habit in job.habits if habit.warning)]
    pairs = [(a, b) for a in left for b in now if a["step"] == b["step"] and a.keys() == b.keys()]
    differing = [a["step"] for a, b in pairs if a != b]
    if differing:
        expected.append(f"step {differing[0]} does not repeat")
        assert has_global(job) and expected[-1] in output, f"step {differing[0]} is not caught"
    assert not [line for line in warnings if not any(text in line for text in expected)], warnings
    says_so = output.count("bit for bit")
    assert says_so <= (not differing) and says_so >= any(
        "train/loss" in a for a, _ in pairs
    ) - bool(differing)
    return {"caught"} if differing else {"said bit for bit"} if says_so else set()


def has_global(job):
    return any(isinstance(habit, menu.InAGlobal) for habit in job.habits)


def run_launch(job, launch, run_dir, show):
    """Returns what it printed."""
    engine, log = new_engine(job, launch, run_dir), run_dir.with_suffix(".log")
    try:
        with (
            log.open("w", buffering=1) as file,
            contextlib.redirect_stdout(file),
            contextlib.redirect_stderr(file),
        ):
            engine.drive()
    except tpuloop.Error as error:
        for habit in job.habits:
            if habit.may_be_refused and (habit.at or 1) - engine.state.step in (0, 1):
                raise Refused(error) from error
        raise
    finally:
        if show:
            print(f"--- {run_dir.name}: {launch}\n{log.read_text()}")
    return log.read_text()


def assert_close(actual, expected):
    """The metrics, the weights and the tracked values. An optimizer's state shows in those."""
    steps = [[row["step"] for row in outcome.rows] for outcome in (actual, expected)]
    assert steps[0] == steps[1], "there are rows for steps {} and {}".format(*steps)
    for row, wanted in zip(actual.rows, expected.rows, strict=True):
        assert_numbers_close(row, wanted, f"step {row['step']}")
    for name in ("model", "ema", "knob"):
        assert_numbers_close(actual.state.get(name, {}), expected.state.get(name, {}), name)


def assert_numbers_close(actual, expected, where):
    assert actual.keys() == expected.keys(), f"{where} has {list(actual)}, not {list(expected)}"
    for key in expected:
        pair = (torch.as_tensor(each[key]).double() for each in (actual, expected))
        torch.testing.assert_close(
            *pair, **ROUNDING, msg=lambda text, key=key: f"{where}: {key}: {text}"
        )


def assert_identical(job, resumed, straight):
    outcomes = [resumed.rows, straight.rows]
    if len({launch.eval_every for launch in job.launches}) > 1:  # compare the evals that both ran
        ours, theirs = ({row["step"] for row in each if "eval/loss" in row} for each in outcomes)
        assert job.steps in ours, "there is no closing eval"
        outcomes = [
            [row for row in each if "eval/loss" not in row or row["step"] in ours & theirs]
            for each in outcomes
        ]
    for row, wanted in zip(*outcomes, strict=True):
        assert row == wanted, f"{row} != {wanted}"
    if any(isinstance(habit, menu.ReplaceInTheModelAlone) for habit in job.habits):
        for state in (resumed.state, straight.state):  # a resume drops what no weight will use
            for name in {"optimizer", "second"} & state.keys():
                del state[name]
    assert_same(resumed.state, straight.state)


def check(job, folder, counts, show=False):
    """Raises an AssertionError that names the comparison, if the job breaks the promise."""
    whole = [dataclasses.replace(job.launches[-1], workers=0, save_every=None)]
    with stage("the straight run"):
        try:
            straight = train(job, whole, folder / "straight", show)
        except Refused as refusal:
            counts["refused"] += 1
            if show:
                print(f"Refused: {refusal}")
            return
    counts["replayed"] += straight.replayed

    outcomes = {"straight": straight.outcome}
    if job.compile:
        with stage("the traced run"):
            traced = train(dataclasses.replace(job, compile=False), whole, folder / "traced", show)
        outcomes = {"traced": traced.outcome, "replayed": straight.outcome}
        with stage("replayed against traced"):
            assert_close(straight.outcome, traced.outcome)
    if not job.is_random:
        plain = Outcome(*PlainLoop(job).train(whole[0].eval_every))
        counts["compared with the plain loop"] += 1
        for name, outcome in outcomes.items():
            with stage(f"{name} against the plain loop"):
                assert_close(outcome, plain)

    with stage("the resumed run"):  # what the straight run took, this one may not refuse
        resumed = train(job, job.launches, folder / "resumed", show)
    counts.update(resumed.verdicts)
    counts["with state in a global"] += has_global(job)
    if not has_global(job):
        with stage("resumed against straight"):
            assert_identical(job, resumed.outcome, straight.outcome)


def hunt(device, seeds, show=False):
    """Returns how many jobs met each check, and a report for each seed that failed."""
    counts, failures = collections.Counter(), {}
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    for seed in seeds:
        job = menu.draw(seed, device)
        counts["ran"] += 1
        with tempfile.TemporaryDirectory(dir=memory) as folder:
            try:
                check(job, Path(folder), counts, show)
            except Exception as error:
                cause = traceback.format_exc() if show else " ".join(str(error).split())[:500]
                failures[seed] = f"{device} seed {seed}: {cause}\n    {job}"
                print(failures[seed], flush=True)
    return counts, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(LONG), default="cpu")
    parser.add_argument("--jobs", type=int, help=f"how many to draw, by default {LONG}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run this one again, and show its output")
    options = parser.parse_args()

    seeds = range(options.first, options.first + (options.jobs or LONG[options.device]))
    if show := options.seed is not None:
        seeds = [options.seed]
        pprint.pprint(menu.draw(options.seed, options.device), width=100)
    counts, failures = collections.Counter(), {}
    # Each program that XLA compiles takes memory maps, of which Linux gives a process 65,530.
    share = 10 if options.device == "xla" else len(seeds)
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(seeds), share):
        with ProcessPoolExecutor(1, context) as pool:
            some = pool.submit(hunt, options.device, seeds[first : first + share], show).result()
        counts += some[0]
        failures |= some[1]
    print(f"Jobs on {options.device}:", *(f"{counts[name]:6} {name}" for name in COUNTED), sep="\n")
    print(f"{len(failures):6} failed", *failures)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

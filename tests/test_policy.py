"""The loop's decisions, as tables. Nothing here trains."""

import math

import pytest

from tpuloop.config.loader import load_config
from tpuloop.config.schema import Checkpoint, Eval, Interval, Log
from tpuloop.distributed.control import Control, Requests
from tpuloop.distributed.group import Group
from tpuloop.state import Best, Cursor, Progress, State
from tpuloop.training import policy

pytestmark = pytest.mark.core


def after(step, batch_size=4, **progress):
    """A run of 10 steps over 10 samples."""
    state = State()
    state.total_steps, state.dataset_length = 10, 10
    for _ in range(step):
        state.advance(Cursor(state.samples + batch_size))
    state.progress = Progress(**progress)
    return state


def best(step, value=1.0, metric="eval/loss", mode="min"):
    return Best(metric=metric, mode=mode, value=value, step=step)


@pytest.mark.parametrize(
    ("train", "length", "step", "samples", "expected"),
    [
        ({"steps": 7}, 100, 3, 30, 7),
        ({"steps": 7}, None, 0, 0, 7),
        ({"epochs": 1}, 100, 0, 0, 10),
        ({"epochs": 1}, 101, 0, 0, 11),
        ({"epochs": 1.1}, 100, 0, 0, 11),  # in floats, 1.1 * 100 is over 110
        ({"epochs": 1}, 100, 2, 50, 7),  # the first two steps had batches of 25
        ({"epochs": 1}, 100, 30, 300, 30),
    ],
)
def test_the_length_of_a_run(train, length, step, samples, expected):
    config = load_config({"run_dir": "run", "data": {"batch_size": 10}, "train": train})
    assert policy.total_steps(config, length, step, samples) == expected


@pytest.mark.parametrize(
    ("interval", "batch_size", "steps"),
    [
        ({}, 4, []),
        ({"every_steps": 4}, 4, [4, 8]),
        ({"every_epochs": 1}, 4, [3, 5, 8, 10]),
        ({"every_epochs": 2}, 4, [5, 10]),
        ({"every_epochs": 4}, 25, [2, 4, 5, 7, 8, 10]),
    ],
)
def test_the_steps_at_which_an_interval_ends(interval, batch_size, steps):
    every = Interval(**interval)
    assert [n for n in range(1, 11) if policy.is_due(every, after(n, batch_size))] == steps


def test_the_last_step_is_logged_too():
    logged = [step for step in range(1, 11) if policy.log_is_due(Log(every_steps=4), after(step))]
    assert logged == [4, 8, 10]


@pytest.mark.parametrize(
    ("state", "asked", "expected"),
    [
        (after(9), False, None),
        (after(9), True, "request"),
        (after(10), False, "length"),
        (after(10), True, "length"),
        (after(10, eval_pending=True), False, None),
        (after(5, evals_since_best=1), False, None),
        (after(10, evals_since_best=2), False, "patience"),
        (after(10, finished="request"), False, "request"),
    ],
)
def test_why_a_run_finishes(state, asked, expected):
    config = Eval(every_steps=1, best="eval/loss", patience=2)
    assert policy.finish_reason(config, state, Requests(stop=asked, finish=asked)) == expected


@pytest.mark.parametrize(
    ("state", "requests", "is_saved", "save"),
    [
        (after(1), {}, False, False),
        (after(4), {}, False, True),
        (after(4), {}, True, False),
        (after(5), {}, False, True),
        (after(1, best=best(1)), {}, False, True),
        (after(2, best=best(1)), {}, False, False),
        (after(1), {"save": True}, True, True),
        (after(1), {"stop": True}, False, True),
        (after(1), {"stop": True}, True, False),
        (after(7, finished="patience"), {}, False, True),
    ],
)
def test_when_to_save(state, requests, is_saved, save):
    config = Checkpoint(every_steps=4, keep_every_steps=5)
    assert policy.should_save(config, state, Requests(**requests), lambda: is_saved) == save


@pytest.mark.parametrize(
    ("mode", "values", "closing", "best_step", "waited"),
    [
        ("min", [3, 1, 2, 1], None, 2, 2),
        ("max", [3, 1, 2, 4], None, 4, 0),
        ("min", [math.nan, 5, math.nan], None, 2, 1),
        ("min", [3, 1, 2], 2, 2, 0),
        ("min", [3, 4, 5], 2, 1, 1),
    ],
)
def test_the_best_eval_and_patience(mode, values, closing, best_step, waited):
    config, progress = Eval(best="eval/x", mode=mode), Progress()
    for step, value in enumerate(values, 1):
        progress.eval_pending = step != closing
        progress = policy.progress_after_eval(config, progress, step, {"eval/x": value})
    assert (progress.best.step, progress.evals_since_best) == (best_step, waited)
    assert progress.evaluated_step == len(values) and not progress.eval_pending


@pytest.mark.parametrize(
    ("finished", "patience", "unfinished", "lengthened", "stays"),
    [
        ("length", 2, False, False, True),
        ("length", 2, True, True, False),
        ("request", 2, True, False, True),
        ("request", 2, True, True, False),
        ("patience", 2, True, True, True),
        ("patience", 3, True, False, False),
    ],
)
def test_what_makes_a_finished_run_go_on(finished, patience, unfinished, lengthened, stays):
    config = Eval(every_steps=1, best="eval/loss", patience=patience)
    saved = Progress(finished=finished, best=best(1), evals_since_best=2)
    progress = policy.progress_after_resume(config, saved, unfinished, lengthened)
    assert progress.finished == (finished if stays else None)


def test_a_best_by_another_metric_is_forgotten():
    saved = Progress(best=best(1, metric="eval/other_loss"), evals_since_best=2)
    progress = policy.progress_after_resume(Eval(best="eval/loss"), saved, True, False)
    assert (progress.best, progress.evals_since_best) == (None, 0)


def test_the_clock_asks_for_saves_and_then_for_a_stop():
    minute = 0
    control = Control(Group(), 2.5, 7.5, clock=lambda: 60 * minute)
    saves, stops = [], []
    for minute in range(1, 10):
        requests = control.agree()
        if requests.save:
            saves.append(minute)
            control.restart_save_timer()
        if requests.stop:
            stops.append(minute)
    assert (saves, stops) == ([3, 6, 9], [8, 9])

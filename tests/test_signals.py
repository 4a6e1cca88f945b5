"""SIGTERM and Ctrl-C save one checkpoint, wherever they land."""

import os
import signal
import time
from pathlib import Path

import jobs
import pytest
from harness import (
    FRESH,
    all_gone,
    assert_same_run,
    checkpoints,
    cli,
    fit,
    job,
    on_ranks,
    rows,
    saved_steps,
    start,
    until,
)

from tpuloop.checkpoint.storage import Disk


def signal_while_paused(child, number, target):
    child.wait_for(lambda: Path("paused").exists() and Path("paused").read_text())
    processes = child.descendants()
    if target == "group":
        os.killpg(child.pid, number)
    elif target == "everyone":  # as a machine that shuts down does
        for pid in [child.pid, *(process.pid for process in processes)]:
            os.kill(pid, number)
    else:
        os.kill(child.pid if target == "launcher" else int(Path("paused").read_text()), number)
    time.sleep(0.5)  # for a launcher to pass it on
    Path("paused").unlink()
    result = child.wait()
    all_gone(processes)
    return result


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_group_saves_and_the_run_resumes_exactly(device, number):
    name = job(device=device, data__workers=2)
    child = start("train", name, env={"FAULT": "pause step 4"})
    result = signal_while_paused(child, number, "group")
    assert result.code == 128 + number and "Traceback" not in result.err
    assert saved_steps() == [4]
    if device == "cpu":
        fit("run_dir=straight")
        fit()
        assert_same_run("straight", "run")


@pytest.mark.parametrize(
    ("number", "target", "where"),
    [
        (signal.SIGTERM, "launcher", "step 4 0"),
        (signal.SIGTERM, "rank", "eval 4 1"),
        (signal.SIGINT, "group", "step 4 1"),
        (signal.SIGTERM, "everyone", "eval 4 0"),
    ],
)
def test_all_ranks_commit_at_the_same_step(number, target, where):
    name = job(parallel__processes=2, data__workers=1, eval__every_steps=4)
    child = start(
        "train", name, env={"FAULT": f"pause {where}", **(FRESH if target == "group" else {})}
    )
    result = signal_while_paused(child, number, target)
    assert result.code == 128 + number, result.err
    assert saved_steps() == [4] and "Traceback" not in result.err


@pytest.mark.parametrize("step", [4, 12])
def test_an_eval_that_was_cut_short_runs_first_on_resume(step):
    changes = {"eval": {"every_steps": 4 if step == 4 else 5, "batch_size": 2, "best": "eval/loss"}}
    fit("run_dir=straight", **changes)
    assert cli("train", job(**changes), env={"FAULT": f"term eval {step}"}).code == 143
    assert saved_steps()[-1] == step
    assert step not in [row["step"] for row in rows(having="eval/loss")]
    fit(**changes)
    assert rows() == rows("straight")


class SlowSave(jobs.Job):
    def setup(self):
        write = Disk.write

        def pausing(*arguments):
            Disk.write = write
            jobs.ACTIONS["pause"](self)
            write(*arguments)

        Disk.write = pausing


def test_a_signal_during_the_last_save_lets_it_commit():
    child = start("train", job(engine="test_signals.SlowSave"))
    assert signal_while_paused(child, signal.SIGTERM, "launcher").code == 143
    assert saved_steps() == [12]


def test_training_goes_on_while_a_save_is_written():
    child = start("train", job(engine="test_signals.SlowSave", checkpoint__every_steps=7))
    child.wait_for(lambda: "eval at step 12" in child.text() and Path("paused").exists())
    assert saved_steps() == [] and child.process.is_alive()
    Path("paused").unlink()
    child.wait().ok()
    fit("run_dir=straight", checkpoint__every_steps=7)
    assert_same_run(checkpoints("straight")[0], checkpoints()[0])


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_exits_at_once(processes):
    child = start("train", job(parallel__processes=processes), env={"FAULT": "pause step 4 0"})
    child.wait_for(Path("paused").exists)
    ranks = child.descendants()
    os.killpg(child.pid, signal.SIGINT)
    until(lambda: "again to exit at once" in child.text("err"))
    os.killpg(child.pid, signal.SIGINT)
    assert child.wait(timeout=30).code == 130
    all_gone(ranks)
    assert saved_steps() == []


def test_fit_puts_the_handlers_back(monkeypatch):
    def mine(*_):
        raise AssertionError("the loop should have had this signal")

    before, on_ctrl_c = signal.signal(signal.SIGTERM, mine), signal.getsignal(signal.SIGINT)
    try:
        monkeypatch.setenv("FAULT", "term step 3")
        with pytest.raises(SystemExit) as stopped:
            fit()
        assert stopped.value.code == 143 and saved_steps() == [3]
        assert signal.getsignal(signal.SIGTERM) is mine
        assert signal.getsignal(signal.SIGINT) is on_ctrl_c
    finally:
        signal.signal(signal.SIGTERM, before)


class SkewedClock(jobs.Job):
    """Only the last rank's clock runs, at a minute a step."""

    def fit(self):
        fast = os.environ["RANK"] == "1"
        real, start = time.monotonic, time.monotonic()
        time.monotonic = lambda: start + 60 * self.state.step * fast
        try:
            return super().fit()
        finally:
            time.monotonic = real


def test_timed_saves_and_the_time_limit_are_agreed_between_ranks():
    changes = {"checkpoint__every_minutes": 2.5, "train__max_minutes": 7.5}
    assert on_ranks(2, "train", job(engine="test_signals.SkewedClock", **changes)).code == 175
    assert saved_steps() == [3, 6, 8]

"""Ranks decide together, and when one cannot go on, none is left hanging."""

import os
import signal
from pathlib import Path

import pytest
from harness import (
    FRESH,
    all_gone,
    cli,
    free_port,
    job,
    losses,
    on_ranks,
    rows,
    saved_steps,
    start,
)

TWO = "parallel.processes=2"


def paused(child):
    """Wait for the job's `pause` fault. Returns every process of the run."""
    child.wait_for(Path("paused").exists)
    return child.descendants()


@pytest.mark.parametrize("rank", [0, 1])
def test_one_rank_alone_can_ask_for_a_save_or_a_stop(rank):
    Path("asks.py").write_text(
        "import jobs\n"
        "class Asks(jobs.Job):\n"
        "    def after_step(self):\n"
        f"        if self.rank == {rank} and self.state.step == 2: self.request_save()\n"
        f"        if self.rank == {rank} and self.state.step == 5: self.request_stop()\n"
    )
    out = on_ranks(2, "train", job(engine="asks.Asks")).ok().out
    assert saved_steps() == [2, 5] and list(losses()) == [1, 2, 3, 4, 5]
    assert out.count("Stopped at step 5") == out.count("step 1/12") == 1 and "Gloo" not in out


def test_a_rank_that_raises_ends_them_all_with_its_error_shown_once():
    result = cli("train", job(checkpoint__every_steps=2), TWO, env={"FAULT": "raise step 3 1"})
    assert result.code == 1 and saved_steps() == [2]
    assert (
        result.err.count("ZeroDivisionError: the hook broke") == result.err.count("Traceback") == 1
    )
    assert "rank 1" in result.err


def test_bad_config_on_every_rank_is_one_message_and_exit_2():
    result = cli("train", job(), TWO, "data.batch_size=7")
    assert result.code == 2 and result.err.count("Use 6 or 8.") == 1
    assert not Path("run").exists()


def test_a_rank_that_dies_is_named():
    result = cli("train", job(), TWO, env={"FAULT": "kill eval 12 1"})
    assert result.code == 175 and "rank 1 was killed by SIGKILL" in result.err
    assert "Traceback" not in result.err


def test_a_stall_shows_each_ranks_phase_and_stack():
    child = start("train", job(parallel__timeout_s=4), TWO, env={"FAULT": "pause eval 12 1"})
    processes = paused(child)
    result = child.wait()
    assert result.code == 175 and result.err.count("stalled for more than parallel.timeout_s") == 1
    assert "rank 0, in an eval" in result.err and "rank 1, in an eval" in result.err
    assert "in _pause" in result.err
    all_gone(processes)


def test_a_rank_that_is_frozen_cannot_keep_the_others_waiting():
    result = cli("train", job(parallel__timeout_s=4), TWO, env={"FAULT": "freeze step 3 0"})
    assert result.code == 175 and "rank 0 did not answer" in result.err


def test_a_single_process_that_stalls_says_where():
    result = cli("train", job(parallel__timeout_s=2), env={"FAULT": "pause step 3"})
    assert result.code == 175 and "rank 0, in a step" in result.err and "in _pause" in result.err


def test_killing_the_launcher_leaves_no_rank_or_worker():
    child = start("train", job(data__workers=1), TWO, env={"FAULT": "pause step 3 0", **FRESH})
    processes = paused(child)
    assert len(processes) >= 4
    os.kill(child.pid, signal.SIGKILL)
    all_gone(processes)


def nodes(*launches):
    """One rank for each of (overrides, fault, working folder), as torchrun would start it."""
    env = {"WORLD_SIZE": len(launches), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    name = Path("job.yaml").absolute()
    return [
        start("train", name, *overrides, env={**env, "RANK": node, "FAULT": fault}, cwd=folder)
        for node, (overrides, fault, folder) in enumerate(launches)
    ]


@pytest.mark.parametrize("lost", [0, 1])
def test_two_nodes_train_lose_one_and_resume_with_one(lost):
    job(checkpoint__every_steps=3)
    both = nodes(*[([], f"pause step 7 {lost}", ".")] * 2)
    both[lost].wait_for(Path("paused").exists)
    survivors = both[1 - lost].descendants()
    both[lost].kill()
    result = both[1 - lost].wait()
    assert result.code != 0 and result.err.count("error: rank") == 1 and " lost " in result.err
    all_gone(survivors)

    out = cli("train", "job.yaml").ok().out
    assert "Resumed at step 6" in out and "the layout was CPU, 2 processes" in out
    assert list(losses()) == list(range(1, 13)) and len(rows(having="eval/loss")) == 1


@pytest.mark.parametrize(
    ("overrides", "folder", "message"),
    [
        (["optimizer.lr=0.5"], ".", "optimizer.lr is 0.02 on rank 0, but 0.5 on rank 1"),
        ([], "elsewhere", "All hosts must share it"),
    ],
)
def test_hosts_that_differ_are_refused_at_the_start(overrides, folder, message):
    job()
    Path("elsewhere").mkdir()
    results = [node.wait() for node in nodes(([], "none", "."), (overrides, "none", folder))]
    assert all(result.code != 0 for result in results)
    assert "".join(result.err for result in results).count(message) == 1
    assert saved_steps() == [] and not Path("elsewhere/run").exists()

"""Hold the rate, branch, and anneal on new data with the optimizer's state kept."""

import jobs
import pytest
import torch
from harness import assert_same, assert_same_run, cli, config, files, fit, job, rows

import tpuloop

pytestmark = pytest.mark.core

HOLD = {"_target_": "tpuloop.WarmupDecay", "warmup_steps": 2, "decay": "linear", "decay_steps": 4}


def rates(run="run"):
    return [round(row["train/lr"] / 0.02, 6) for row in rows(run, "train/lr")]


def test_the_rate_holds_until_the_last_decay_steps_and_follows_a_longer_run():
    fit("train.steps=10", "checkpoint.keep_every_steps=5", scheduler=HOLD)
    assert rates() == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert cli("rewind", "run", 5).code == 0
    fit(scheduler=HOLD)
    fit("run_dir=straight", scheduler=HOLD)
    assert_same_run("run", "straight")
    with pytest.raises(tpuloop.ConfigError, match="decay_steps should be a whole number"):
        fit("run_dir=bad", "scheduler.decay_steps=2.5")


NEW_DATA = {"seed": 5, "data__train__length": 24, "data__shuffle": False}
BRANCH = {"run_dir": "branch", "resume_from": "run", "resume_reset": ["data", "scheduler"]}
ANNEAL = {"_target_": "torch.optim.lr_scheduler.LinearLR", "start_factor": 1.0, "end_factor": 0.0}


def test_a_branch_keeps_adams_state_and_begins_new_data_and_a_new_schedule(device):
    cli("train", job("trunk.yaml", train__steps=7, device=device)).ok()
    before = files("run")
    changes = {"scheduler": {**ANNEAL, "total_iters": 5}, "checkpoint__every_steps": 2}
    name = job(**BRANCH, **NEW_DATA, **changes, device=device, train__compile="auto")
    out = cli("train", name).ok().out
    assert "The data and the scheduler start afresh here" in out and files("run") == before
    assert rates("branch")[7:] == [1, 0.8, 0.6, 0.4, 0.2]
    assert tpuloop.load("branch")["optimizer"]["state"][0]["step"] == 12

    assert cli("train", name, "run_dir=killed", env={"FAULT": "kill step 11"}).code < 0
    assert "warning" not in cli("train", name, "run_dir=killed").ok().err
    assert_same_run("branch", "killed")


def test_the_new_data_starts_at_its_first_sample_and_counts_its_own_epochs():
    fit("train.steps=7")
    changes = {
        **BRANCH,
        **NEW_DATA,
        "train": {"epochs": 2},
        "scheduler": {**HOLD, "decay_steps": 2},
    }
    state = jobs.Witness(config(**changes)).fit()
    assert (jobs.seen(7)[:, 0] * 1024).tolist() == list(range(8))
    assert (state.step, state.epoch) == (13, 2)
    assert rates("branch")[7:] == [0.5, 1, 1, 1, 1, 0.5]
    assert_same(torch.load("start-7.pt")["state"], tpuloop.load("run")["optimizer"]["state"])


def test_each_can_be_reset_alone():
    fit("train.steps=7")
    state = fit(**{**BRANCH, "resume_reset": "scheduler"}, scheduler=None)
    assert state.samples == 96 and rates("branch")[7:] == [1] * 5
    with pytest.raises(tpuloop.ConfigError, match=r"seed was 0.*resume_reset"):
        fit("run_dir=other", "resume_reset=[scheduler]", **BRANCH, **NEW_DATA)
    state = fit("run_dir=data", "resume_reset=[data]", **BRANCH, **NEW_DATA)
    fit("run_dir=straight")
    assert state.samples == 40 and rates("data")[7:] == rates("straight")[7:]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (jobs.Points()[index] for index in range(40))


def test_a_stream_can_follow_indexed_data_and_the_other_way_round():
    stream = {"data__train": {"_target_": Stream}}
    fit("train.steps=3")
    jobs.Witness(config(**BRANCH, **stream, train__steps=6)).fit()
    again = {**BRANCH, "run_dir": "again", "resume_from": "branch"}
    jobs.Witness(config(**again, **stream, train__steps=7)).fit()
    assert all((jobs.seen(step)[:, 0] * 1024).tolist() == list(range(8)) for step in (3, 6))
    assert fit("run_dir=indexed", **again).samples == 48


def test_a_branch_with_no_source_or_no_steps_is_refused():
    with pytest.raises(tpuloop.ConfigError, match="resume_reset needs resume_from"):
        fit("resume_reset=[data]")
    fit()
    with pytest.raises(tpuloop.ConfigError, match="begins at step 12, and the count goes on"):
        fit("train.steps=5", **BRANCH)
    with pytest.raises(tpuloop.ConfigError, match="resume_reset"):
        fit("resume_reset=[optimizer]", **BRANCH)

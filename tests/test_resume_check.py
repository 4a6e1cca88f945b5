"""A resume predicts nothing. It names what has changed, and compares what it can."""

import json
import signal
import time
from pathlib import Path

import jobs
import pytest
import torch
from harness import assert_same_run, cli, fit, job, on_ranks, saved_steps

pytestmark = pytest.mark.core

CALLS = {"loss": 0}


class Timed(jobs.Job):
    def loss(self, batch):
        self.log(clock=time.time())
        return super().loss(batch)


class CountsGlobally(jobs.Job):
    def loss(self, batch):
        CALLS["loss"] += 1
        return super().loss(batch) * (2 if CALLS["loss"] > 5 else 1)


def killed(*overrides, at=9, **changes):
    """The last checkpoint is at step 4, and the last row at step `at` - 1."""
    name = job(checkpoint__every_steps=4, eval__every_steps=3, **changes)
    again = ["checkpoint.every_steps=100"]
    if not Path("run").exists():
        cli("train", name, env={"FAULT": "stop step 4"}).ok()
    assert cli("train", name, *again, *overrides, env={"FAULT": f"kill step {at}"}).code < 0
    return name


def resumes():
    return json.loads(cli("inspect", "run", "--json").ok().out)["resumes"]


def test_steps_that_are_done_again_are_compared_once_and_the_clock_raises_no_alarm():
    result = cli("train", killed(engine="test_resume_check.Timed"), "data.workers=1").ok()
    assert result.out.count("bit for bit") == 1 and result.err == ""
    assert "Steps 5 to 8 repeat" in result.out and "but for train/clock" in result.out
    stopped, after_kill = resumes()
    assert (stopped["next_batch"], stopped["redone_steps"]) == ("the same", "not compared")
    assert after_kill["redone_steps"] == "bit for bit, up to step 8"
    table = cli("inspect", "run").ok().out
    assert "not compared" in table and "bit for bit" in table


def test_state_in_a_global_is_caught_at_the_first_step_that_differs_and_remembered():
    name = job(engine="test_resume_check.CountsGlobally", checkpoint__every_steps=4)
    assert cli("train", name, env={"FAULT": "kill step 8"}).code == -signal.SIGKILL
    result = cli("train", name, env={"FAULT": "stop step 10"}).ok()
    assert result.err.count("warning") == 1 and "bit for bit" not in result.out
    assert "step 6 does not repeat" in result.err and "state in a global" in result.err
    assert resumes()[0]["redone_steps"] == "differ at step 6"
    assert "Earlier: step 6 differed" in cli("train", name).ok().out


def test_rows_from_other_devices_or_settings_are_not_compared():
    name = killed("train.clip_norm=0.01")
    result = cli("train", name, env={"FAULT": "kill step 7"})  # as the checkpoint was written
    assert "warning" not in result.err and "bit for bit" not in result.out
    result = on_ranks(2, "train", name).ok()
    assert "warning" not in result.err and "bit for bit" not in result.out
    assert {each["redone_steps"] for each in resumes()} == {"not compared"}
    assert "the layout was CPU and is now CPU, 2" in resumes()[-1]["changed"][0]


class FromFile(jobs.Points):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        text = Path("shift").read_text()
        if text == "hang" and index == 32:
            time.sleep(600)
        return inputs + (float(text) if index == 39 else 0), label


FROM_FILE = {"data__train": {"_target_": "test_resume_check.FromFile"}, "data__shuffle": False}


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
def test_another_batch_on_any_rank_is_named_and_the_run_goes_on(ranks, workers):
    name = job(**FROM_FILE, data__workers=workers)
    Path("shift").write_text("0")
    on_ranks(ranks, "train", name, env={"FAULT": "stop step 4"}).ok()
    Path("shift").write_text("1")
    result = on_ranks(ranks, "train", name).ok()
    assert result.err.count("warning: the data differs") == 1 and "step 5" in result.err
    assert "Finished at step 12" in result.out and resumes()[0]["next_batch"] == "differs"


@pytest.mark.parametrize("text", ["not a number", "hang"])
def test_a_next_batch_that_fails_or_hangs_costs_no_checkpoint(text):
    Path("shift").write_text(text)
    result = cli("train", job(**FROM_FILE, checkpoint__every_steps=4, parallel__timeout_s=7))
    assert result.code == (175 if text == "hang" else 1) and saved_steps() == [4]
    assert ("stalled" if text == "hang" else "the dataset raised at index 39") in result.err
    Path("shift").write_text("0")
    assert cli("train", "job.yaml").ok().err == ""
    cli("train", "job.yaml", "run_dir=straight").ok()
    assert_same_run("straight", "run")


def test_settings_outside_the_config_and_the_models_libraries_are_named(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "__version__", "1.0", raising=False)
    fit("train.steps=2", scheduler=None)
    monkeypatch.setattr(jobs, "__version__", "1.1")
    torch.set_float32_matmul_precision("high")
    try:
        fit("train.steps=3", scheduler=None)
        out = capsys.readouterr().out
        fit("train.steps=3", scheduler=None)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "Changed: jobs was 1.0 and is now 1.1" in out
    assert "Changed: the precision of fp32 products was highest and is now high" in out
    out = capsys.readouterr().out
    assert "Earlier: at step 2, jobs was 1.0" in out and "Changed" not in out


@pytest.mark.xla
def test_xlas_flags_are_named():
    name = job(device="xla", data__eval=None, scheduler=None, train__steps=1)
    cli("train", name).ok()
    out = cli("train", name, env={"XLA_FLAGS": "--xla_cpu_enable_fast_math=false"}).ok().out
    assert "Changed: XLA_FLAGS was" in out and "fast_math=false" in out

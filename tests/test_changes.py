"""Each row of the promise's "what changed" table."""

import math

import jobs
import pytest
import torch
from harness import assert_same, assert_same_run, config, files, fit, rows
from test_plain_loop import torchs_warmup_and_cosine

import tpuloop

pytestmark = pytest.mark.core

COSINE = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 12}


@pytest.fixture
def stop_at_5(monkeypatch):
    def stop(*overrides, **changes):
        monkeypatch.setenv("FAULT", "stop step 5")
        assert fit(*overrides, **changes).step == 5

    return stop


def rates():
    return [row["train/lr"] for row in rows(having="train/lr")]


def test_workers_logging_evals_and_saves_change_no_bit(stop_at_5, capsys):
    fit("run_dir=straight")
    stop_at_5()
    fit("data.workers=1", "eval.every_steps=2", "eval.batch_size=3", "checkpoint.every_steps=1")
    assert_same_run("straight", "run")
    assert "warning" not in capsys.readouterr().err


def test_another_batch_size_and_accumulation_see_the_same_augmented_samples(capsys):
    fit("run_dir=straight", "train.steps=9", engine="jobs.Witness")
    straight = torch.cat([jobs.seen(step) for step in range(9)])
    fit(engine="jobs.Witness", train={"epochs": 0.6})
    state = fit("data.batch_size=12", engine="jobs.Witness", train={"epochs": 1.8, "accumulate": 3})
    assert (state.step, state.samples) == (7, 72)
    assert_same(torch.cat([jobs.seen(step) for step in range(7)]), straight)
    assert_same(torch.load("start-3.pt")["model"], tpuloop.load("run", 3)["model"])
    assert "data.batch_size was 8 and is now 12" in capsys.readouterr().out


def test_another_thread_count_is_reported(stop_at_5, capsys):
    stop_at_5()
    torch.set_num_threads(2)
    try:
        fit()
    finally:
        torch.set_num_threads(1)
    out = capsys.readouterr().out
    assert "threads was 1 and is now 2" in out


def test_the_built_in_schedule_follows_a_new_length_and_rate(capsys):
    fit()
    fit("train.steps=20", "optimizer.lr=0.1", "optimizer.weight_decay=0.3")
    assert rates()[12:] == pytest.approx(torchs_warmup_and_cosine(0.1, 3, 20)[12:])
    assert tpuloop.load("run")["optimizer"]["param_groups"][0]["weight_decay"] == 0.3
    assert capsys.readouterr().out.count("optimizer.lr was 0.02 and is now 0.1") == 1


def test_without_a_scheduler_a_new_rate_applies_and_a_hooks_rate_is_kept():
    class Halving(jobs.Job):
        def after_step(self):
            self.state.optimizer.param_groups[0]["lr"] /= 2

    for overrides in (["train.steps=2"], ["train.steps=3"], ["train.steps=4", "optimizer.lr=0.5"]):
        Halving(config(scheduler=None), *overrides).fit()
    assert rates() == [0.02, 0.01, 0.005, 0.5]


def test_a_torch_scheduler_goes_on_up_to_its_own_end():
    fit("train.steps=6", scheduler=COSINE)
    assert fit(scheduler=COSINE).step == 12
    assert rates()[-1] == pytest.approx(0.01 * (1 + math.cos(math.pi * 11 / 12)))


def test_other_changes_take_effect_and_are_reported(stop_at_5, capsys):
    stop_at_5(params={"note": "a"})
    state = fit("model.dropout=0.5", "train.clip_norm=null", params={"note": "b"})
    assert state.model.blocks[1].p == 0.5
    out = capsys.readouterr().out
    for line in ("model.dropout was unset and is now 0.5", "params.note was a and is now b"):
        assert line in out
    assert "train.clip_norm was 1.0 and is now unset" in out


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("seed=1", "seed was 0"),
        ("data.shuffle=false", "data.shuffle"),
        ("data.train.length=41", "length of data.train was 40 and is now 41"),
        ("model.width=10", r"shape of model.blocks.0.0.weight was \[9, 6\]"),
        ("model.norm=true", "blocks.0.1.weight"),
        ("optimizer._target_=torch.optim.Adam", "type of optimizer"),
        ("scheduler={_target_: tpuloop.WarmupDecay}", "type of scheduler"),
        ("scheduler=null", "scheduler was removed"),
        ("optimizer.lr=0.5", "optimizer.lr was 0.02 and is now 0.5"),
        ("optimizer.betas=[0.5, 0.9]", "optimizer.betas"),
        ("scheduler.T_max=20", "scheduler.T_max was 12"),
        ("train.steps=13", "train.steps now reaches step 13, past the T_max"),
    ],
)
def test_what_a_resume_cannot_follow_is_refused_with_the_way_out(stop_at_5, override, named):
    stop_at_5(scheduler=COSINE)
    before = files("run")
    with pytest.raises(tpuloop.ConfigError, match=f"{named}.*init_from"):
        fit(override, scheduler=COSINE)
    assert files("run") == before


def test_a_subclass_cannot_change_a_torch_schedulers_arguments_unnoticed():
    class Own(jobs.Job):
        def build_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=self.total_steps)

    Own(config(), "train.steps=4").fit()
    with pytest.raises(tpuloop.ConfigError, match=r"scheduler\.total_iters was 4 and is now 12"):
        Own(config()).fit()


def test_a_tracked_name_that_comes_or_goes_is_reported(capsys):
    class Tracks(jobs.Job):
        def setup(self):
            self.state.track(self.config.params["name"], jobs.Box(1))

    Tracks(config(params={"name": "old"}), "train.steps=2").fit()
    Tracks(config(params={"name": "new"}), "train.steps=3").fit()
    err = capsys.readouterr().err
    assert "no 'new', so it starts afresh" in err and "'old', which is no longer tracked" in err

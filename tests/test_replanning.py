"""What a resume says about a change is what happens; and optimizers and schedulers of all kinds."""

import collections
import enum
import functools
import os
import time

import jobs
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import (
    Child,
    assert_same,
    assert_same_run,
    config,
    fit,
    job,
    on_ranks,
    python,
    rows,
    saved_steps,
)
from test_edits import in_launches
from test_plain_loop import logged_rates
from torch import nn, optim

import tpuloop

pytestmark = pytest.mark.core


class Weighted(jobs.Job):
    def build_model(self):
        model = super().build_model()
        model.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, self.config.params["w"]]))
        return model

    def setup(self):
        self.state.track("box", jobs.Box(self.config.params["box"]))


@pytest.mark.parametrize(
    ("change", "named"), [("w", "model.criterion.weight"), ("box", "box.value")]
)
def test_a_new_value_that_the_checkpoint_overwrites_gets_a_warning(change, named, capsys):
    values = config(engine=None, params={"w": 1.0, "box": 1.0, "other": 1})
    Weighted(values, "train.steps=2").fit()
    Weighted(values, "train.steps=3", "params.other=2").fit()
    out, err = capsys.readouterr()
    assert "params.other was 1" in out and "no effect" not in err
    Weighted(values, f"params.{change}=9.0").fit()
    out, err = capsys.readouterr()
    assert f"{named} is now built with another value" in err


Colour = enum.Enum("Colour", "RED BLUE")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (np.float64(0.5), np.float64(0.25)),
        (np.array([1, 2]), np.array([1, 3])),
        (torch.tensor(1.0), torch.tensor(2.0)),
        (Colour.RED, Colour.BLUE),
        ({"a"}, {"b"}),
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_values_from_python_are_compared_by_value(before, now, capsys):
    fit("train.steps=1", params={"x": before})
    fit("train.steps=1", params={"x": before})
    assert "Changed" not in capsys.readouterr().out
    fit("train.steps=1", params={"x": now})
    assert "Changed: params.x" in capsys.readouterr().out


def decay(step, *, num_training_steps):
    """As Transformers writes its schedules."""
    return max(0.0, 1 - step / num_training_steps)


class Linear(jobs.Job):
    def build_scheduler(self, optimizer):
        steps = self.config.params.get("steps") or self.total_steps
        return optim.lr_scheduler.LambdaLR(
            optimizer, functools.partial(decay, num_training_steps=steps)
        )


def test_a_lambda_schedule_follows_a_new_length_from_the_first_step_on():
    Linear(config(engine=None), "train.steps=4").fit()
    Linear(config(engine=None), "train.steps=8").fit()
    assert logged_rates()[4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_going_past_the_end_of_a_transformers_schedule_is_refused():
    transformers = pytest.importorskip("transformers")
    cosine = transformers.get_cosine_schedule_with_warmup
    scheduler = {"_target_": cosine, "num_warmup_steps": 1, "num_training_steps": 4}
    fit("train.steps=4", scheduler=scheduler)
    with pytest.raises(tpuloop.ConfigError, match="past the num_training_steps of scheduler"):
        fit("train.steps=8", scheduler=scheduler)
    longer = {**scheduler, "num_training_steps": 8}
    fit("train.steps=8", scheduler=longer)
    fit("train.steps=8", "run_dir=straight", scheduler=longer)
    assert logged_rates()[4:] == [row["train/lr"] for row in rows("straight", "train/lr")][4:]


class Counting:
    """A scheduler with the interface of timm's."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs = optimizer, t_in_epochs

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.02 / (1 + epoch)

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.optimizer.param_groups[0]["lr"] = 0.02 / (1 + num_updates)

    def state_dict(self):
        return {"t_in_epochs": self.t_in_epochs}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("t_in_epochs", [True, False])
def test_a_scheduler_that_wants_the_step_count_gets_it(t_in_epochs):
    in_launches(
        tpuloop.Engine, config(scheduler={"_target_": Counting, "t_in_epochs": t_in_epochs})
    )
    assert logged_rates() == [0.02 / step for step in range(1, 13)]


def test_a_scheduler_that_wants_anything_else_is_refused_at_the_start():
    class Watching(Counting):
        def step(self, metric):
            pass

    with pytest.raises(tpuloop.ConfigError, match=r"Watching\.step needs more than the step count"):
        fit(scheduler={"_target_": Watching, "t_in_epochs": True})
    assert not os.path.exists("run")


class Lookahead(optim.Optimizer):
    """Wraps an optimizer as pytorch_optimizer's does, with a state_dict of its own making."""

    def __init__(self, parameters, lr):
        self.inner, self.defaults = optim.Adam(parameters, lr), {}
        self.state = collections.defaultdict(dict)
        self.slow = [p.detach().clone() for p in self.param_groups[0]["params"]]

    @property
    def param_groups(self):
        return self.inner.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"slow": self.slow, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.inner.load_state_dict(state["inner"])


def test_a_wrapped_optimizer_resumes_exactly_and_follows_a_new_rate():
    values = config(optimizer={"_target_": Lookahead, "lr": 0.02}, scheduler=None)
    tpuloop.Engine(values, "run_dir=straight").fit()
    in_launches(tpuloop.Engine, values)
    assert_same_run("straight", "run")
    tpuloop.Engine(values, "train.steps=13", "optimizer.lr=0.5").fit()
    assert logged_rates()[-2:] == [0.02, 0.5]


class Harder(jobs.Job):
    def build_dataset(self, split):
        data = super().build_dataset(split)
        if split == "train" or not self.config.params["hard"]:
            return data
        return [(data[index][0], (index + 1) % 3) for index in range(len(data))]


def test_a_new_eval_set_is_not_judged_by_the_old_best_and_a_finished_run_scores_it(capsys):
    evals = {"every_steps": 3, "best": "eval/loss", "patience": 3}
    values = config(engine=None, eval=evals, params={"hard": False})
    easy = Harder(values).fit().metrics["eval/loss"]
    Harder(values, "eval.batch_size=3", "params.note=1").fit()
    assert "eval set has changed" not in capsys.readouterr().out

    engine = Harder(values, "params.hard=true")
    state = engine.fit()
    inputs, labels = torch.utils.data.default_collate(engine.build_dataset("eval"))
    hard = F.cross_entropy(state.model.eval()(inputs), labels).item()
    assert state.metrics["eval/loss"] == pytest.approx(hard, rel=1e-5) and hard > easy
    assert f"Best: eval/loss {hard:.4g} at step 12" in capsys.readouterr().out


@pytest.mark.parametrize("why", ["patience", "request", "stream"])
@pytest.mark.parametrize("stopped", [False, True])
def test_the_last_step_is_logged_once_however_the_run_finishes(why, stopped, monkeypatch):
    class Ends(jobs.Job):
        def build_dataset(self, split):
            data = super().build_dataset(split)
            return Stream(data) if why == "stream" and split == "train" else data

        def summarize(self, values):
            return {"loss": 1.0}

        def after_step(self):
            if why == "request" and self.state.step == 5:
                self.request_stop(finished=True)
            super().after_step()

    values = config(engine=None, scheduler=None, log__every_steps=100)
    if why == "stream":
        values["train"] = {"epochs": 1}
    if why == "patience":
        values["eval"] = {"every_steps": 1, "best": "eval/loss", "patience": 4}
    Ends(values, "run_dir=every", "log.every_steps=1").fit()
    if stopped:
        monkeypatch.setenv("FAULT", "stop step 5")
    for _ in range(3):
        assert Ends(values).fit().step == 5
    assert rows(having="train/loss") == rows("every", "train/loss")[-1:]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data, first=0):
        self.data, self.first = data, first

    def __iter__(self):
        return (self.data[index] for index in range(self.first, len(self.data)))


class OwnShare(jobs.Job):
    def build_dataset(self, split):
        if split == "eval":
            return None
        return Stream(jobs.Points(), first=self.rank)


def test_fit_returns_the_weights_of_ranks_that_had_a_stream_each():
    state = OwnShare(config(engine=None, parallel__processes=2, train__steps=2)).fit()
    assert state.step == 2
    assert_same(state.model.state_dict(), tpuloop.load("run")["model"])


def test_predict_says_what_it_scores(capsys):
    def said(*overrides):
        capsys.readouterr()
        tpuloop.Engine(config(), *overrides).predict(jobs.Points(3))
        return capsys.readouterr()

    assert "scores the model as it was built, untrained" in said().err
    fit("train.steps=2")
    assert "Scoring the checkpoint at step 2" in said("seed=1").out
    out, err = said("run_dir=other", "init_from=run")
    assert "Scoring the weights of init_from" in out and "warning" not in err


def test_an_unknown_best_metric_loses_no_training():
    with pytest.raises(tpuloop.ConfigError, match="Did you mean eval/accuracy"):
        fit(eval={"best": "eval/acuracy", "mode": "max"})
    assert saved_steps() == [12]
    assert fit(eval={"best": "eval/accuracy", "mode": "max"}).metrics["eval/examples"] == 11


def test_total_steps_in_build_dataset_is_given_or_explained():
    class Sized(jobs.Job):
        def build_dataset(self, split):
            return jobs.Points(self.total_steps * 8) if split == "train" else None

    assert Sized(config(engine=None, train__steps=3)).fit().epoch == 1
    with pytest.raises(tpuloop.ConfigError, match="total_steps depends on the training data"):
        Sized(config(engine=None, run_dir="other", train={"epochs": 1})).fit()


def test_a_predict_that_stalls_is_timed():
    def score():
        engine = tpuloop.Engine(config(parallel__timeout_s=3))
        engine.predict(jobs.Points(3), lambda _: time.sleep(200))

    result = Child(score).wait()
    assert result.code == 175 and "rank 0, in an eval" in result.err


def test_resume_from_inside_the_same_run_points_to_rewind(capsys):
    fit("train.steps=4", "checkpoint.every_steps=2")
    assert fit("train.steps=5", "resume_from=run/checkpoints/step-00000002-0001").step == 5
    out, err = capsys.readouterr()
    assert "Resumed at step 4" in out and "use `tpuloop rewind`" in err


def test_a_steps_that_is_left_half_way_does_not_swallow_a_signal():
    script = (
        "import os, signal, harness, tpuloop; steps = tpuloop.Engine(harness.config()).steps();"
        "next(steps); os.kill(os.getpid(), signal.SIGTERM)"
    )
    result = python("-c", script)
    assert result.code == 143 and "Traceback" not in result.err


def test_optimizer_state_comes_back_in_its_memory_order():
    class Rotating(optim.SGD):
        """Keeps a column-major matrix, as Shampoo and SOAP get theirs from eigh and qr."""

        def step(self, closure=None):
            first = self.param_groups[0]["params"][0]
            self.state[first].setdefault("basis", torch.randn(3, 4, 5).permute(2, 0, 1))
            super().step()

    state = in_launches(tpuloop.Engine, config(optimizer={"_target_": Rotating}), stops=[5])
    (basis,) = (each["basis"] for each in state.optimizer.state.values() if "basis" in each)
    assert basis.stride() == (1, 20, 5)
    assert_same(basis, tpuloop.load("run", 5)["optimizer"]["state"][0]["basis"])


def test_a_tracker_that_cannot_connect_does_not_keep_the_run_from_starting(capsys):
    def connect():
        raise ConnectionError("no route")

    assert fit(log__to=[{"_target_": connect}]).step == 12
    assert "no route" in capsys.readouterr().err


class BrokenOnOneRank(jobs.Job):
    def build_dataset(self, split):
        if split == "train":
            return super().build_dataset(split)
        return Stream(jobs.Points(30, noise=0.0, bad=20 if self.rank else None), first=self.rank)


def test_an_eval_stream_that_raises_on_one_rank_saves_first():
    result = on_ranks(2, "train", job(engine="test_replanning.BrokenOnOneRank", train__steps=2))
    assert result.code == 1 and "this sample is unreadable" in result.err
    assert saved_steps() == [2]

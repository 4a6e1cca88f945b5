"""Bad steps: what a run that meets one says, and how train.skip gets past them."""

import contextlib
import io
import itertools
import math
import re

import jobs
import pytest
import torch
from harness import (
    ON_TORCHTPU,
    ON_XLA,
    assert_same,
    assert_same_run,
    cli,
    config,
    fit,
    isolated,
    job,
    on,
    on_ranks,
    rows,
    saved_steps,
    tpu_host,
)

import tpuloop

pytestmark = pytest.mark.core


class Spoilt(jobs.Points):
    """Unshuffled and in batches of 8, step n has the samples from 8 * (n - 1) on."""

    def __init__(self, steps=(3,), times=math.nan, length=800):
        super().__init__(length)
        self.indices, self.times = [8 * step - 1 for step in steps], times

    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x * self.times if index in self.indices else x, label


def spoilt(*steps, times=math.nan, **changes):
    train = {"_target_": "test_skip.Spoilt", "steps": list(steps), "times": times}
    return {"data__train": train, "data__shuffle": False, "data__eval": None} | changes


def counts(run="run"):
    return [row["train/skipped"] for row in rows(run, "train/skipped")]


def assert_unchanged(step, names=("model",), run="run"):
    before, after = tpuloop.load(run, step - 1), tpuloop.load(run, step)
    for name in names:
        assert_same(before[name], after[name], name)
    assert_same(before["optimizer"]["state"], after["optimizer"]["state"])


EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep_last": None}}


@pytest.mark.parametrize(
    ("device", "more"),
    [
        ("cpu", {}),
        pytest.param("xla", {}, marks=pytest.mark.xla),
        pytest.param("xla", {"compile": True}, marks=pytest.mark.xla),
        pytest.param("xla", {"compile": True, "accumulate": 2}, marks=pytest.mark.xla),
        pytest.param("tpu", {"compile": True}, marks=pytest.mark.torchtpu),
    ],
)
def test_a_skipped_step_changes_only_the_data_and_the_schedule(device, more):
    train = {"steps": 8, "clip_norm": 1.0, "skip": "nonfinite", **more}
    model = {"_target_": "jobs.Net", "norm": True, "dropout": 0.0}
    name = job(**spoilt(1, 6, model=model, train=train, **EVERY_STEP))
    env = tpu_host() if device == "tpu" else {}
    command = "train", name, f"device={device}"
    said = cli(*command, env=env).ok()
    assert said.err.count("warning") == 2 and "Skipped: 2 of 8 steps" in said.out
    assert "step 6 is skipped: the loss is nan, on the samples 40, 41," in said.err
    assert_unchanged(6)
    assert counts() == [1, 1, 1, 1, 1, 2, 2, 2] and rows()[5]["train/loss"] is None
    last = tpuloop.load("run")
    assert last["optimizer"]["state"][0]["step"] == 6 and last["scheduler"]["last_epoch"] == 8

    rarely = "run_dir=killed", "checkpoint.every_steps=4"
    assert cli(*command, *rarely, env={**env, "FAULT": "kill step 7"}).code < 0
    cli(*command, *rarely, env=env).ok()
    assert_same_run("run", "killed")

    cli("train", name, "run_dir=cpu", "train.compile=false").ok()
    close = {"rtol": 0.05, "atol": 0.02} if device == "tpu" else {"rtol": 1e-3, "atol": 1e-4}
    for key, expected in tpuloop.load("cpu")["model"].items():
        if not (device == "xla" and key.endswith("running_var")):  # XLA's is the biased one
            assert_same(last["model"][key], expected, key, **close)


class Rough(jobs.Job):
    """The loss of a spoilt batch is finite, and so large as its inputs."""

    def loss(self, batch):
        return super().loss(batch) * batch[0].abs().mean()


def spikes(device, *steps, run="run", length=80, **changes):
    train = {"steps": length, "skip": "spikes", "compile": "auto"}
    changes = {"train": train, "optimizer__lr": 1e-3, "scheduler": None} | changes
    Rough(config(**spoilt(*steps, times=1e4, run_dir=run, device=device, **changes))).fit()


@pytest.mark.parametrize("device", ["cpu", ON_XLA])
def test_spikes_are_skipped_once_64_norms_are_known_and_one_hides_no_other(device):
    def train(device):
        spikes(device, 70, 72)
        spikes(device, 70, 72, run="stopped", length=69)
        spikes(device, 70, 72, run="stopped")
        spikes(device, 60, run="early")

    on(device, train)
    assert counts()[68:73] == [0, 1, 1, 2, 2] and counts()[-1] == 2
    assert rows()[69]["train/grad_norm"] > 100 * rows()[68]["train/grad_norm"]
    assert_same_run("run", "stopped")
    assert counts("early")[-1] == 0


def test_a_lasting_rise_of_the_norm_comes_to_be_accepted():
    class Louder(jobs.Job):
        def loss(self, batch):
            return super().loss(batch) * (30 if self.state.step >= 70 else 1)

    Louder(config(train={"steps": 150, "skip": "spikes"}, optimizer__lr=1e-4)).fit()
    assert 5 < counts()[-20] == counts()[-1] < 60


@pytest.mark.xla
def test_under_replay_skipping_reads_nothing_and_traces_nothing():
    def train():
        import torch_xla.debug.metrics as metrics

        settings = spoilt(20, model__norm=True, device="xla", log__every_steps=1000)
        settings["train"] = {"steps": 30, "skip": "spikes", "compile": True}
        engine, seen = tpuloop.Engine(config(**settings)), {}
        for state in engine.steps():
            reads = metrics.metric_data("TransferFromDeviceTime")
            seen[state.step] = reads and reads[0], metrics.counter_value("xla::native_batch_norm")
        return seen

    seen = isolated(train)
    assert seen[10] == seen[29] and all(seen[10]) and counts() == [1]


@pytest.mark.parametrize("shard", [False, True])
def test_one_ranks_bad_sample_is_skipped_by_all(shard):
    name = job(**spoilt(3, train={"steps": 5, "skip": "spikes"}, model__norm=True, **EVERY_STEP))
    on_ranks(2, "train", name, f"parallel.shard={shard}").ok()
    assert counts() == [0, 0, 1, 1, 1]
    assert_unchanged(3)


@pytest.mark.xla
def test_a_replayed_run_in_shards_skips_and_goes_on_on_the_cpu():
    train = {"steps": 5, "skip": "spikes", "compile": True}
    name = job(**spoilt(3, train=train, model__width=8, **EVERY_STEP))
    said = cli("train", name, "device=xla", "parallel.shard=true", env={"CPU_NUM_DEVICES": 2}).ok()
    assert said.err.count("warning") == 1
    assert_unchanged(3)
    cli("train", name, "train.steps=6", "train.compile=false").ok()
    assert counts()[-1] == 1 and tpuloop.load("run")["optimizer"]["state"][0]["step"] == 5


class Two(jobs.Job):
    """The head has an optimizer and a schedule of its own."""

    def build_optimizer(self, model):
        return tpuloop.instantiate(self.config.optimizer, model.blocks.parameters())

    def setup(self):
        second = torch.optim.SGD(self.state.model.head.parameters(), lr=0.1, momentum=0.9)
        self.second = self.state.track("second", second)
        self.schedule = self.state.track("schedule", self.build_scheduler(second))

    def update(self, batches):
        self.backward(self.loss(batches[0]))
        self.optimizer_step(self.state.optimizer)
        self.optimizer_step(self.second)

    def after_step(self):
        self.schedule.step()
        self.log(second_lr=self.second.param_groups[0]["lr"])
        super().after_step()


def test_a_bad_gradient_of_the_second_optimizer_stops_the_first_too():
    class Job(Two):
        def loss(self, batch):
            bias = self.state.model.head.bias
            root = (bias - bias.detach()).sum().sqrt() if self.state.step == 2 else 0
            return super().loss(batch) + root

    Job(config(train={"steps": 4, "skip": "nonfinite"}, **EVERY_STEP)).fit()
    assert counts() == [0, 0, 1, 1] and math.isfinite(rows()[2]["train/loss"])
    assert_unchanged(3)


@pytest.mark.parametrize("device", ["cpu", ON_XLA, ON_TORCHTPU], indirect=True)
def test_a_second_optimizer_follows_its_schedule_and_is_clipped_alone(device):
    name = job(engine="test_skip.Two", device=device, train__compile="auto", data__eval=None)
    assert "warning" not in cli("train", name).ok().err
    ratios = [b["train/lr"] / a["train/second_lr"] for a, b in itertools.pairwise(rows())]
    assert ratios == pytest.approx([0.2] * 11)
    assert rows()[0]["train/grad_norm"] != rows()[0]["train/grad_norm_second"]
    killed = "train", name, "run_dir=killed", "checkpoint.every_steps=4"
    assert cli(*killed, env={"FAULT": "kill step 7"}).code < 0
    cli(*killed).ok()
    assert_same_run("run", "killed")


def test_a_second_schedule_that_nothing_steps_is_named(capsys):
    type("Idle", (Two,), {"after_step": lambda _: None})(config(engine=None)).fit()
    assert "nothing steps schedule: call its step() in after_step" in capsys.readouterr().err


def test_the_gradient_norm_is_that_before_clipping_and_the_users_own_wins():
    class Job(jobs.Job):
        def before_optimizer_step(self, optimizer):
            grads = [p.grad.flatten() for p in self.state.model.parameters()]
            self.log(own=torch.cat(grads).norm(), **({"grad_norm": 7} if self.state.step else {}))

    Job(config(train={"steps": 2, "clip_norm": 1e-3})).fit()
    first, second = rows(having="train/own")
    assert (
        first["train/grad_norm"] == pytest.approx(first["train/own"]) and first["train/own"] > 0.1
    )
    assert second["train/grad_norm"] == 7 and "train/skipped" not in second
    fit("run_dir=plain", "train.clip_norm=null")
    assert rows("plain", "train/grad_norm") == []


@pytest.mark.parametrize("device", ["cpu", ON_XLA])
def test_the_error_names_the_first_bad_step_and_the_way_past_it_works(device):
    def train(device):
        job = spoilt(6, device=device, train__compile="auto", checkpoint__every_steps=4)
        with pytest.raises(tpuloop.Error, match="diverged") as caught:
            fit("log.every_steps=10", **job)
        assert saved_steps() == [4]
        with contextlib.redirect_stderr(io.StringIO()) as err:
            fit("train.skip=nonfinite", **job)
        return str(caught.value), err.getvalue()

    error, said = on(device, train)
    assert "at step 6, on the samples 40, 41, 42, 43, 44, 45, 46, 47." in error
    assert "train.skip=nonfinite" in error
    assert said.count("warning") == 1 and counts()[-1] == 1


def test_the_named_samples_are_those_of_the_shuffled_dataset():
    train = {"_target_": Spoilt, "steps": [2], "length": 40}
    with pytest.raises(tpuloop.Error, match="diverged") as caught:
        fit("log.every_steps=100", data__train=train)
    assert "15" in re.search(r"on the samples ([\d, ]+)", str(caught.value))[1].split(", ")


@pytest.mark.parametrize("every", [1, 5, 10_000])
def test_whether_a_run_survives_does_not_depend_on_what_is_logged(every):
    class Job(jobs.Job):
        def loss(self, batch):  # the gradients stay finite, and so do later losses
            return super().loss(batch) + (math.inf if self.state.step == 2 else 0)

    with pytest.raises(tpuloop.Error, match="the loss is inf at step 3,"):
        Job(config(log__every_steps=every)).fit()


def test_a_diverged_run_that_logs_nothing_stops_within_100_steps():
    engine = tpuloop.Engine(config(**spoilt(2, train__steps=10**6, log__every_steps=10**6)))
    with pytest.raises(tpuloop.Error, match="at step 2,"):
        engine.fit()
    assert engine.state.step == 100


def test_a_run_that_skips_all_the_time_stops_at_one_step_whatever_its_intervals():
    job = spoilt(*range(4, 101), train={"steps": 100, "skip": "nonfinite"})
    fit("run_dir=resumed", "train.steps=50", **job)
    for settings in (["log.every_steps=1"], ["log.every_steps=1000"], ["run_dir=resumed"]):
        with pytest.raises(tpuloop.Error, match="skipped 90 of the steps from 4 to 93"):
            fit(*settings, **job)


def test_a_batch_with_no_scored_label_is_not_a_bad_step():
    changes = {"data__batch_size": 1, "data__shuffle": False, "train__skip": "nonfinite"}
    fit(**jobs.TOKENS, **changes)
    assert counts()[-1] == 0
